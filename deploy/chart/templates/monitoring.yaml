{{- if .Values.monitoring.enabled }}
{{- $cluster := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- $labels := merge (include "kvfabric.labels" . | fromYaml) .Values.monitoring.labels }}
{{- range $name, $components := dict "router" (list "router") "servers" (list "prefill" "decode") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "kvfabric.labels" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $components }}}
  podMetricsEndpoints:
    - port: {{ eq $name "router" | ternary "metrics" "http" }}
      interval: 15s
      # The alerts and the dashboard select by these.
      relabelings:
        - {action: replace, targetLabel: kvfabric_cluster, replacement: {{ toJson $cluster }}}
        - {action: replace, targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
        - {action: replace, targetLabel: rdma, sourceLabels: [__meta_kubernetes_pod_label_kvfabric_rdma]}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-alerts
  labels: {{ toJson $labels }}
# Narrowed to this release, so that two releases do not raise each other's alerts.
spec: {{- .Files.Get "monitoring/alerts.yaml" | replace `kvfabric_cluster!=""` (printf "kvfabric_cluster=%q" $cluster) | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "kvfabric.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  kvfabric.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
