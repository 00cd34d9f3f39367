"""Where a router can subscribe to an engine's KV events."""

from typing import Any


def port(config: Any) -> int | None:
    """None unless vLLM publishes them on a TCP port that it binds, and that its configuration names."""
    events = config.kv_events_config
    if not events or not events.enable_kv_cache_events or events.publisher != "zmq":
        return None
    # vLLM binds only a wildcard, and dials any other address.
    is_bound = events.endpoint.startswith("tcp://") and ("*" in events.endpoint or "::" in events.endpoint)
    first = events.endpoint.rpartition(":")[2]
    if not is_bound or not first.isdecimal() or int(first) == 0:
        return None
    return int(first) + int(config.parallel_config.data_parallel_index)
