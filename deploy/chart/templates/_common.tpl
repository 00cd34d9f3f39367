{{/* The fixed ports. A server takes the last four once for each rank or data-parallel engine, counting up. */}}
{{- define "kvfabric.ports" -}}
http: 8000
metrics: 9100
session: 7700
tcp: 7800
control: 7900
events: 5557
{{- end }}

{{/* What selects all pods of a release. */}}
{{- define "kvfabric.labels" -}}
app.kubernetes.io/name: kvfabric
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What selects one kind of pod. Takes `root` and `component`. */}}
{{- define "kvfabric.componentLabels" -}}
{{ include "kvfabric.labels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* A list of arguments. Kubernetes would replace $(NAME) in them by a variable, which might be a key. */}}
{{- define "kvfabric.arguments" -}}
{{- range . }}
- {{ replace "$" "$$" . | toJson }}
{{- end }}
{{- end }}

{{/* A variable from the Secret, unless its entry is turned off. Takes `variable`, `secret` and `entry`. */}}
{{- define "kvfabric.secretVariable" -}}
{{- if .entry -}}
- name: {{ .variable }}
  valueFrom:
    secretKeyRef: {name: {{ toJson .secret }}, key: {{ toJson .entry }}}
{{- end }}
{{- end }}

{{/* What all pods' specs share. Takes `root`, and the component's `settings`. */}}
{{- define "kvfabric.podSpec" -}}
automountServiceAccountToken: false
# A Service called kvfabric or vllm would otherwise set KVFABRIC_PORT or VLLM_PORT to a URL.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .settings.leaveSeconds .settings.drainSeconds 15 }}
imagePullSecrets: {{ toJson .root.Values.imagePullSecrets }}
nodeSelector: {{ toJson .settings.nodeSelector }}
tolerations: {{ toJson .settings.tolerations }}
affinity: {{ toJson .settings.affinity }}
{{- end }}
