{{- range $component := list "prefill" "decode" "router" }}
{{- $pods := dict "root" $ "component" $component }}
---
# When nodes are drained, pods of one kind leave one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "kvfabric.componentLabels" $pods | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvfabric.componentLabels" $pods | nindent 6 }}
{{- end }}
