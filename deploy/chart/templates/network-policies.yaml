{{- if .Values.networkPolicy.enabled }}
{{- $ports := include "kvfabric.ports" . | fromYaml }}
{{- $policy := .Values.networkPolicy }}
{{- $router := dict "root" . "component" "router" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "kvfabric.componentLabels" $router | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvfabric.componentLabels" $router | nindent 6 }}
  policyTypes: [Ingress]
  # A rule whose `from` is empty admits everyone, so an empty list gets no rule.
  ingress:
    {{- with $policy.clients }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: {{ $ports.http }}}
    {{- end }}
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: {{ $ports.metrics }}}
    {{- end }}

{{- range $component := list "prefill" "decode" }}
{{- $server := dict "root" $ "component" $component }}
{{- $settings := include "kvfabric.serverSettings" $server | fromJson }}
{{- $ranks := until (int $settings.gpus) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "kvfabric.componentLabels" $server | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvfabric.componentLabels" $server | nindent 6 }}
  policyTypes: [Ingress]
  # Each port is listed, because some network plug-ins ignore `endPort`.
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvfabric.componentLabels" $router | nindent 14 }}
      ports:
        - {protocol: TCP, port: {{ $ports.http }}}
        {{- range $ranks }}
        - {protocol: TCP, port: {{ add $ports.control . }}}
        {{- if $settings.kvEvents }}
        - {protocol: TCP, port: {{ add $ports.events . }}}
        {{- end }}
        {{- end }}
    - from:
        - podSelector:
            matchLabels: {{- include "kvfabric.labels" $ | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
      ports:
        {{- range $ranks }}
        - {protocol: UDP, port: {{ add $ports.session . }}}
        - {protocol: TCP, port: {{ add $ports.tcp . }}}
        {{- end }}
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports:
        - {protocol: TCP, port: {{ $ports.http }}}
    {{- end }}
{{- end }}
{{- end }}
