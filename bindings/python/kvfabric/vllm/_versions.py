"""All that differs between the versions of vLLM, and the check that an unknown version has what the connector needs."""

import importlib
import math
from collections.abc import Iterator
from typing import Any

from .._needs import missing
from ..errors import ArgumentError

# Dynamo 1.6 needs 0.31. That lacks `get_loaded_kv_cache_group_ids`, and keeps loaded blocks from zeroing by itself.
KNOWN = ("0.31.", "0.32.", "0.36.")
CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1"
HOOKS = "on_new_request bind_kv_cache_manager get_transfer_results build_connector_worker_meta has_pending_push_work"
MODELS_WITH_REPLICATED_RINGS = ("vllm.models.glm5next.", "vllm.models.hy_v4_flash.", "vllm.models.qwen4_exp.")
NEEDS = {
    f"{CONNECTOR}.base": [
        "SupportsHMA",
        "KVConnectorTransferResults.failed_recving",
        "KVConnectorWorkerMetadata",
        "KVConnectorHandshakeMetadata",
        "KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
        "KVConnectorBase_V1.get_loaded_kv_cache_group_ids",
        *(f"KVConnectorBase_V1.{hook}" for hook in HOOKS.split()),
    ],
    f"{CONNECTOR}.metrics": ["KVConnectorStats", "KVConnectorPromMetrics"],
    "vllm.config": [
        "VllmConfig.num_prefill_lookahead_tokens",
        "ParallelConfig.num_ubatches",
        "ParallelConfig.data_parallel_hybrid_lb",
        "ParallelConfig.data_parallel_external_lb",
    ],
    "vllm.distributed": ["get_pp_group", "get_dcp_group", "get_pcp_group", "get_tensor_model_parallel_rank"],
    "vllm.forward_context": ["get_forward_context"],
    "vllm.model_executor.layers.attention": ["Attention"],
    "vllm.model_executor.layers.mamba.mamba_utils": ["is_conv_state_dim_first"],
    "vllm.v1.core.block_pool": ["BlockPool.touch", "BlockPool.free_blocks", "BlockPool.get_cached_block"],
    "vllm.v1.core.kv_cache_manager": ["KVCacheManager.get_blocks"],
    "vllm.v1.core.sched.output": ["SchedulerOutput.has_sync_kv_loads"],
    "vllm.v1.core.single_type_kv_cache_manager": ["SingleTypeKVCacheManager.get_num_skipped_tokens"],
    "vllm.v1.kv_cache_interface": [
        "KVCacheGroup.kv_cache_specs|KVCacheGroupSpec.kv_cache_spec",
        "KVCacheGroup.manager_cls|KVCacheGroupSpec.kv_cache_spec",
        "KVCacheConfig.transfer_group_ids",
        "KVCacheConfig.needs_kv_cache_zeroing",
        "AttentionSpec.max_tp_shards",
        "AttentionSpec.state_content_bytes",
        "AttentionSpec.num_head_slots",
        "AttentionSpec.kv_quant_mode",
        "MambaSpec.shapes",
    ],
    "vllm.v1.metrics.cache_hit_source": ["CacheHitSource.P2P"],
    "vllm.v1.request": ["RequestStatus", "Request.skip_reading_external_kv|Request.get_skip_reading_prefix_cache"],
    "vllm.v1.worker.ubatching": ["dbo_enabled"],
}


def check() -> None:
    """Raises if this vLLM is not one that the connector was tested with, and lacks something that it calls."""
    version = importlib.import_module("vllm").__version__
    if not version.startswith(KNOWN) and (lacking := list(missing(NEEDS))):
        raise ArgumentError(
            f"the kvfabric connector was tested with vLLM 0.31, 0.32 and 0.36, and vLLM {version} lacks "
            f"{', '.join(lacking)}; use one of those versions, or a newer kvfabric"
        )


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    unlike = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: unlike.get(name, group.kv_cache_spec) for name in group.layer_names}


def policy(group: Any) -> Any:
    """What has the group's `block_size`, `dcp_sharded` and `prefix_replay_tokens`."""
    return group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec


def kinds(group: Any) -> set[str]:
    """The classes that decide how the group's blocks are used, without their suffix, such as "Mamba"."""
    spec = getattr(group, "kv_cache_spec", None)
    first = next(iter(getattr(spec, "kv_cache_specs", {}).values()), spec)
    decider = group.manager_cls if spec is None else type(first)
    return {base.__name__.removesuffix("Manager").removesuffix("Spec") for base in decider.__mro__}


def is_replicated(spec: Any, module: Any, is_slot: bool) -> bool:
    """Whether every rank has the same bytes, though the spec does not say so. A wrong no only refuses unlike ranks."""
    is_latent = any("MLA" in base.__name__ for base in type(spec).__mro__)
    return is_latent or (is_slot and type(module).__module__.startswith(MODELS_WITH_REPLICATED_RINGS))


def first_kept(manager: Any, tokens: int) -> int:
    """The positions before this one have no block once `tokens` are computed, even within the window."""
    unbacked = getattr(manager, "_num_unbacked_leading_blocks", lambda _: 0)
    return int(unbacked(tokens) * manager.block_size)


def loads_nothing(request: Any) -> bool:
    """Whether a decode server computes this request itself, as it must for the prompt's log probabilities."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    return bool(request.get_skip_reading_prefix_cache())


def drop_stale_hashes(request: Any, config: Any, cache: Any) -> None:
    """Call it when the prompt has been shortened."""
    if hasattr(request, "truncate_block_hashes"):
        request.truncate_block_hashes(cache.hash_block_size, config.num_hash_lookahead_tokens)
    elif cache.hash_block_size:
        del request.block_hashes[request.num_tokens // cache.hash_block_size :]


def hit_source(name: str) -> Any:
    """What vLLM's metrics call the place that a load comes from. Those of 0.31 name none."""
    try:
        from vllm.v1.metrics.cache_hit_source import CacheHitSource
    except ModuleNotFoundError:
        return None
    return CacheHitSource[name]


def tells_of_sleep(connector_base: type) -> bool:
    return hasattr(connector_base, "unregister_kv_caches")


def components(spec: Any, page: Any, layer: Any) -> dict[str, tuple[Any, int | None]]:
    """The parts of a byte view `[B, H, N, C]` that ranks share along H, each with the most shards that it can have."""
    if hasattr(spec, "components"):
        return dict(declared_components(spec, page, ""))
    return dict(inferred_components(spec, page, layer)) if hasattr(spec, "shapes") else {}


def declared_components(spec: Any, page: Any, path: str) -> Iterator[tuple[str, tuple[Any, int | None]]]:
    if not hasattr(spec, "components"):
        yield path, (page, spec.max_tp_shards)
        return
    for name, view in spec.split(page).items():
        yield from declared_components(spec.components[name], view, f"{path}/{name}".lstrip("/"))


def inferred_components(spec: Any, page: Any, layer: Any) -> Iterator[tuple[str, tuple[Any, int | None]]]:
    """vLLM 0.32 gives only the states' shapes. A convolution's channels are several projections, each sharded alone."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    states = page.flatten(1)[:, : sum(sizes)].split(sizes, dim=1)
    kind = spec.mamba_type.name
    if kind not in ("MAMBA1", "MAMBA2", "GDN_ATTN") or len(states) != 2 or spec.tp_replicated:
        yield from ((str(index), (state[:, None, None], None)) for index, state in enumerate(states))
        return
    conv = states[0].unflatten(1, (*spec.shapes[0], -1))
    conv = conv if is_conv_state_dim_first() else conv.transpose(1, 2)
    inner = conv.shape[1] if kind == "MAMBA1" else math.prod(spec.shapes[1][:2])
    outer = (conv.shape[1] - inner) // 2
    parts = {"q": outer, "k": outer, "v": inner} if kind == "GDN_ATTN" else {"x": inner, "B": outer, "C": outer}
    for name, view in zip(parts, conv.split(list(parts.values()), dim=1), strict=True):
        if view.numel():
            yield f"conv/{name}", (view, layer.norm.n_groups if name in "BC" else None)
    yield "temporal", (states[1].unflatten(1, (spec.shapes[1][0], 1, -1)), None)
