# Each target needs the labels kvfabric_cluster, component and pod. The chart's PodMonitors set them.
#
# A counter of failures appears with its first failure, so increase() alone would miss that one.
# The half before `or` counts a series that is new.
groups:
  - name: kvfabric
    rules:
      - alert: KvfabricLaneFellBack
        expr: |
          sum by (kvfabric_cluster, pod, lane) (
            (
              vllm:kvfabric_fallbacks_total{kvfabric_cluster!=""}
              unless last_over_time(vllm:kvfabric_fallbacks_total{kvfabric_cluster!=""}[5m] offset 10m)
            )
            or increase(vllm:kvfabric_fallbacks_total{kvfabric_cluster!=""}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "A rail of {{ $labels.lane }} went down on {{ $labels.pod }}, and its KV took another."
          description: Search the pod's log for "KV falls back", which names the rail, the peer and the cause.

      # A lane that never opened does not count as a fall-back.
      - alert: KvfabricRdmaUnused
        expr: |
          sum by (kvfabric_cluster, pod, lane) (
            rate(vllm:kvfabric_loaded_bytes_total{kvfabric_cluster!="", rdma="true", lane=~"tcp|quic"}[5m])
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pod }} has RDMA cards, but loads KV over {{ $labels.lane }}."
          description: Search the pod's log for "is reached by", which says why rdma was passed over.

      # Aborted loads are left out, since a client that hangs up causes them.
      - alert: KvfabricLoadsFailed
        expr: |
          sum by (kvfabric_cluster, pod, reason) (
            (
              vllm:kvfabric_failed_loads_total{kvfabric_cluster!="", reason!="aborted"}
              unless last_over_time(vllm:kvfabric_failed_loads_total{kvfabric_cluster!=""}[5m] offset 10m)
            )
            or increase(vllm:kvfabric_failed_loads_total{kvfabric_cluster!="", reason!="aborted"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pod }} could not load KV, for the reason {{ $labels.reason }}."
          description: Search the pod's log for "could not be loaded", which names the request and the cause.

      # Each load that succeeds is counted once in wire_seconds.
      - alert: KvfabricManyLoadsFail
        expr: |
          sum by (kvfabric_cluster) (rate(vllm:kvfabric_failed_loads_total{kvfabric_cluster!="", reason!="aborted"}[5m]))
          > 0.1 * sum by (kvfabric_cluster) (rate(vllm:kvfabric_wire_seconds_count{kvfabric_cluster!=""}[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "In {{ $labels.kvfabric_cluster }}, more than one load fails for every ten that succeed."
          description: Decode servers compute those prompts themselves. KvfabricLoadsFailed names the pods and reasons.

      - alert: KvfabricRequestsFail
        expr: |
          sum by (kvfabric_cluster) (rate(kvfabric_errors_total{kvfabric_cluster!="", status=~"429|5.."}[5m]))
          > 0.05 * sum by (kvfabric_cluster) (rate(kvfabric_ttft_seconds_count{kvfabric_cluster!=""}[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "In {{ $labels.kvfabric_cluster }}, more than one request fails for every twenty that are answered."
          description: 429 means that the routers are full, 503 that they have no server, and 502 or 504 that servers fail.

      - alert: KvfabricComponentDown
        expr: max by (kvfabric_cluster, component) (up{kvfabric_cluster!=""}) == 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "No {{ $labels.component }} pod of {{ $labels.kvfabric_cluster }} answers Prometheus."
          description: If the pods are ready, check that networkPolicy.scrapers admits Prometheus.
