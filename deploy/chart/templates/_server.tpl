{{/* `servers`, with what `prefill` or `decode` changes. Takes `root` and `component`. */}}
{{- define "kvfabric.serverSettings" -}}
{{- $shared := .root.Values.servers }}
{{- $own := get .root.Values .component | default dict }}
{{- $settings := mergeOverwrite (deepCopy $shared) (deepCopy $own) }}
{{- range $name := list "args" "env" "volumes" "volumeMounts" }}
  {{- $_ := set $settings $name (concat (get $shared $name | default list) (get $own $name | default list)) }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* The arguments of `vllm serve`. Takes `root`, `component` and `settings`. */}}
{{- define "kvfabric.serverArguments" -}}
{{- $ports := include "kvfabric.ports" . | fromYaml }}
{{- if hasKey .settings.connector "key" }}
  {{- fail "vLLM logs the connector's settings, so put the key in the Secret that secret.name names" }}
{{- end }}
{{- range $name := list "host" "port" "tcp_port" "control_port" }}
  {{- if hasKey $.settings.connector $name }}
    {{- fail (printf "the chart sets the connector's %s to match its NetworkPolicy; leave it out" $name) }}
  {{- end }}
{{- end }}

{{- $transfer := dict "kv_connector" "KvfabricConnector" "kv_connector_extra_config" .settings.connector }}
{{- if eq .component "prefill" }}
  {{- $_ := set $transfer "kv_role" "kv_producer" }}
{{- else }}
  {{- $_ := set $transfer "kv_role" "kv_consumer" }}
  {{- $_ := set $transfer "kv_load_failure_policy" "recompute" }}
{{- end }}

{{- $arguments := list
  (required "set `model` to a Hugging Face id, or to a folder in one of servers.volumes" .root.Values.model)
  "--host=0.0.0.0"
  (printf "--port=%d" (int $ports.http))
  (printf "--shutdown-timeout=%d" (int .settings.drainSeconds))
  "--disable-access-log-for-endpoints=/health,/metrics"
  (printf "--kv-transfer-config=%s" (toJson $transfer))
}}
{{- if .settings.kvEvents }}
  {{- $events := dict "enable_kv_cache_events" true "endpoint" (printf "tcp://*:%d" (int $ports.events)) }}
  {{- $arguments = append $arguments (printf "--kv-events-config=%s" (toJson $events)) }}
{{- end }}
{{- include "kvfabric.arguments" (concat $arguments (.settings.args | default list)) }}
{{- end }}

{{/* The user's `resources`, with the GPUs and the RDMA cards. Takes `root` and `settings`. */}}
{{- define "kvfabric.serverResources" -}}
{{- $rdma := .root.Values.rdma }}
{{- $devices := dict }}
{{- if .settings.gpuResource }}
  {{- $_ := set $devices .settings.gpuResource .settings.gpus }}
{{- end }}
{{- if $rdma.enabled }}
  {{- $resource := required "set rdma.resource to your device plug-in's name for the cards, such as rdma/ib" $rdma.resource }}
  {{- $_ := set $devices $resource $rdma.count }}
{{- end }}
{{- mergeOverwrite (deepCopy .settings.resources) (dict "limits" $devices) | toJson }}
{{- end }}
