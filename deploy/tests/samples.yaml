# Ten minutes of a router and a decode server, in promtool's notation, for the dashboard to draw.
'up{kvfabric_cluster="a", component="router", pod="r"}': 1x10
'kvfabric_requests_total{kvfabric_cluster="a", component="router", pod="r", route="split"}': 0+60x10
'kvfabric_errors_total{kvfabric_cluster="a", component="router", pod="r", status="503"}': 0+1x10
'kvfabric_requests_under_way{kvfabric_cluster="a", component="router", pod="r"}': 3x10
'kvfabric_ttft_seconds_bucket{kvfabric_cluster="a", component="router", pod="r", le="0.1"}': 0+60x10
'kvfabric_ttft_seconds_bucket{kvfabric_cluster="a", component="router", pod="r", le="+Inf"}': 0+60x10
'kvfabric_inter_token_seconds_bucket{kvfabric_cluster="a", component="router", pod="r", le="0.1"}': 0+60x10
'kvfabric_inter_token_seconds_bucket{kvfabric_cluster="a", component="router", pod="r", le="+Inf"}': 0+60x10
'kvfabric_ttft_stage_seconds_sum{kvfabric_cluster="a", component="router", pod="r", stage="prefill"}': 0+6x10
'kvfabric_ttft_stage_seconds_count{kvfabric_cluster="a", component="router", pod="r", stage="prefill"}': 0+60x10
'kvfabric_link_bytes_per_second{kvfabric_cluster="a", component="router", pod="r", from="p", to="d"}': 1000x10
'kvfabric_link_backlog_seconds{kvfabric_cluster="a", component="router", pod="r", from="p", to="d"}': 0.1x10
'vllm:kvfabric_loaded_bytes_total{kvfabric_cluster="a", component="decode", pod="d", lane="tcp"}': 0+1000x10
'vllm:kvfabric_failed_loads_total{kvfabric_cluster="a", component="decode", pod="d", lane="tcp", reason="peer"}': _x5 1x5
'vllm:kvfabric_fallbacks_total{kvfabric_cluster="a", component="decode", pod="d", lane="rdma"}': _x5 1x5
'vllm:kvfabric_wire_seconds_bucket{kvfabric_cluster="a", component="decode", pod="d", lane="tcp", le="0.1"}': 0+60x10
'vllm:kvfabric_wire_seconds_bucket{kvfabric_cluster="a", component="decode", pod="d", lane="tcp", le="+Inf"}': 0+60x10
'vllm:kvfabric_exposed_seconds_bucket{kvfabric_cluster="a", component="decode", pod="d", lane="tcp", le="0.1"}': 0+60x10
'vllm:kvfabric_exposed_seconds_bucket{kvfabric_cluster="a", component="decode", pod="d", lane="tcp", le="+Inf"}': 0+60x10
'vllm:num_requests_waiting{kvfabric_cluster="a", component="decode", pod="d"}': 2x10
'vllm:kv_cache_usage_perc{kvfabric_cluster="a", component="decode", pod="d"}': 0.5x10
'vllm:prompt_tokens_by_source_total{kvfabric_cluster="a", component="decode", pod="d", source="local_compute"}': 0+60x10
'vllm:generation_tokens_total{kvfabric_cluster="a", component="decode", pod="d"}': 0+60x10
'vllm:num_preemptions_total{kvfabric_cluster="a", component="decode", pod="d"}': 0+1x10
