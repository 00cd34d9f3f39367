"""What a store needs of vLLM's configuration, and which of that its keys must cover."""

import json
from typing import Any

from vllm import envs

from ..errors import ArgumentError


def prepare(config: Any) -> None:
    """Call it while the connector is made. vLLM's scheduler reads these settings after that."""
    # vLLM also turns it off by itself, for models in which a prefix's KV cannot be used again.
    if not config.cache_config.enable_prefix_caching:
        raise ArgumentError("the connector's store needs vLLM's prefix cache; turn that on, or leave out the store")
    if config.model_config.enable_sleep_mode and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        raise ArgumentError("an engine in its caller's process cannot end its saves before sleep; leave out the store")
    transfer = config.kv_transfer_config
    # A store is a cache, so what it lacks must be computed.
    transfer.kv_load_failure_policy = "recompute"
    # Only a consumer keeps freed blocks from a load until the steps that still write them have ended.
    if transfer.is_kv_producer:
        transfer.kv_role = "kv_both"


def salt(config: Any) -> str:
    """What changes the KV of the same tokens, and is not in the fabric's name for the model."""
    model = config.model_config
    text = model.hf_text_config
    rope = [getattr(text, name, None) for name in ("rope_parameters", "rope_scaling", "rope_theta")]
    overrides = None if callable(model.hf_overrides) else model.hf_overrides
    return json.dumps([model.revision, model.quantization, model.dtype, rope, overrides], sort_keys=True, default=str)
