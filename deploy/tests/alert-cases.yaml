# For `promtool test rules`. A check without exp_alerts expects silence.
rule_files: [../chart/monitoring/alerts.yaml]
tests:
  - name: the first fall-back is reported, and so is a later one
    interval: 1m
    input_series:
      - series: vllm:kvfabric_fallbacks_total{kvfabric_cluster="a", pod="d", lane="none"}
        values: 0x70
      - series: vllm:kvfabric_fallbacks_total{kvfabric_cluster="a", pod="d", lane="rdma"}
        values: _x20 1x29 2x20
    alert_rule_test:
      - {alertname: KvfabricLaneFellBack, eval_time: 19m}
      - alertname: KvfabricLaneFellBack
        eval_time: 20m
        exp_alerts: &fell_back
          - exp_labels: {kvfabric_cluster: a, pod: d, lane: rdma, severity: warning}
            exp_annotations:
              summary: A rail of rdma went down on d, and its KV took another.
              description: Search the pod's log for "KV falls back", which names the rail, the peer and the cause.
      - {alertname: KvfabricLaneFellBack, eval_time: 31m}
      - {alertname: KvfabricLaneFellBack, eval_time: 51m, exp_alerts: *fell_back}

  - name: a missed scrape does not bring back an old failure
    interval: 1m
    input_series:
      - series: vllm:kvfabric_fallbacks_total{kvfabric_cluster="a", pod="d", lane="rdma"}
        values: 1x19 stale 1x20
      - series: vllm:kvfabric_failed_loads_total{kvfabric_cluster="a", pod="d", lane="tcp", reason="peer"}
        values: 1x19 stale 1x20
    alert_rule_test:
      - {alertname: KvfabricLaneFellBack, eval_time: 30m}
      - {alertname: KvfabricLoadsFailed, eval_time: 30m}

  - name: tcp is reported only where there are cards
    interval: 1m
    input_series:
      - series: vllm:kvfabric_loaded_bytes_total{kvfabric_cluster="a", pod="slow", rdma="true", lane="tcp"}
        values: 0+1000x20
      - series: vllm:kvfabric_loaded_bytes_total{kvfabric_cluster="a", pod="fast", rdma="true", lane="rdma"}
        values: 0+1000x20
      - series: vllm:kvfabric_loaded_bytes_total{kvfabric_cluster="b", pod="plain", rdma="false", lane="tcp"}
        values: 0+1000x20
    alert_rule_test:
      - {alertname: KvfabricRdmaUnused, eval_time: 5m}
      - alertname: KvfabricRdmaUnused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kvfabric_cluster: a, pod: slow, lane: tcp, severity: warning}
            exp_annotations:
              summary: slow has RDMA cards, but loads KV over tcp.
              description: Search the pod's log for "is reached by", which says why rdma was passed over.

  - name: the first failed load is reported, and aborted ones are not
    interval: 1m
    input_series:
      - series: vllm:kvfabric_failed_loads_total{kvfabric_cluster="a", pod="d", lane="tcp", reason="aborted"}
        values: 0+5x70
      - series: vllm:kvfabric_failed_loads_total{kvfabric_cluster="a", pod="d", lane="tcp", reason="peer"}
        values: _x20 1x29 2x20
    alert_rule_test:
      - {alertname: KvfabricLoadsFailed, eval_time: 5m}
      - alertname: KvfabricLoadsFailed
        eval_time: 20m
        exp_alerts: &load_failed
          - exp_labels: {kvfabric_cluster: a, pod: d, reason: peer, severity: warning}
            exp_annotations:
              summary: d could not load KV, for the reason peer.
              description: Search the pod's log for "could not be loaded", which names the request and the cause.
      - {alertname: KvfabricLoadsFailed, eval_time: 31m}
      - {alertname: KvfabricLoadsFailed, eval_time: 51m, exp_alerts: *load_failed}

  - name: it is critical when no load succeeds, but not when few fail
    interval: 1m
    input_series:
      - series: vllm:kvfabric_failed_loads_total{kvfabric_cluster="broken", reason="mismatch"}
        values: 0+60x20
      - series: vllm:kvfabric_wire_seconds_count{kvfabric_cluster="broken", lane="none"}
        values: 0x20
      - series: vllm:kvfabric_failed_loads_total{kvfabric_cluster="busy", reason="peer"}
        values: 0+5x20
      - series: vllm:kvfabric_wire_seconds_count{kvfabric_cluster="busy", lane="tcp"}
        values: 0+60x20
    alert_rule_test:
      - alertname: KvfabricManyLoadsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kvfabric_cluster: broken, severity: critical}
            exp_annotations:
              summary: In broken, more than one load fails for every ten that succeed.
              description: Decode servers compute those prompts themselves. KvfabricLoadsFailed names the pods and reasons.

  - name: the cluster's errors are reported, and the clients' are not
    interval: 1m
    input_series:
      - series: kvfabric_errors_total{kvfabric_cluster="broken", status="503"}
        values: 0+6x20
      - series: kvfabric_ttft_seconds_count{kvfabric_cluster="broken"}
        values: 0+60x20
      - series: kvfabric_errors_total{kvfabric_cluster="busy", status="400"}
        values: 0+60x20
      - series: kvfabric_errors_total{kvfabric_cluster="busy", status="502"}
        values: 0+1x20
      - series: kvfabric_ttft_seconds_count{kvfabric_cluster="busy"}
        values: 0+60x20
    alert_rule_test:
      - alertname: KvfabricRequestsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: {kvfabric_cluster: broken, severity: critical}
            exp_annotations:
              summary: In broken, more than one request fails for every twenty that are answered.
              description: 429 means that the routers are full, 503 that they have no server, and 502 or 504 that servers fail.

  - name: a component is down only when none of its pods answers
    interval: 1m
    input_series:
      - {series: 'up{kvfabric_cluster="a", component="prefill", pod="p"}', values: 0x20}
      - {series: 'up{kvfabric_cluster="a", component="decode", pod="d1"}', values: 0x20}
      - {series: 'up{kvfabric_cluster="a", component="decode", pod="d2"}', values: 1x20}
      - {series: 'up{component="database"}', values: 0x20}
    alert_rule_test:
      - {alertname: KvfabricComponentDown, eval_time: 10m}
      - alertname: KvfabricComponentDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {kvfabric_cluster: a, component: prefill, severity: critical}
            exp_annotations:
              summary: No prefill pod of a answers Prometheus.
              description: If the pods are ready, check that networkPolicy.scrapers admits Prometheus.
