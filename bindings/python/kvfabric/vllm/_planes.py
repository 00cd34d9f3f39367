"""From the spec and the tensor of one of vLLM's layers to its planes, and this rank's share of each."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from .._cache import Plane
from . import _versions
from ._layer import Layer

MAX_FORMAT = 63


@dataclass(frozen=True)
class Place:
    """Where a rank stands among those of its pipeline stage."""

    rank: int
    size: int
    """Both of tensor parallelism."""
    copies: int = 1
    """The ranks of prefill context parallelism, which each have these heads."""
    turn: int = 0
    """Its rank in decode context parallelism."""


def planes_of(layer: Layer, config: Any, place: Place) -> dict[str, Plane]:
    spec = layer.spec
    parts = _versions.components(spec, layer.tensor.view(torch.uint8), layer.module)
    if not layer.is_attention:
        return state_planes(layer, parts or {"0": (layer.tensor, None)}, place)
    shards = attention_shards(layer, config, place.size)
    views = {name: view for name, (view, _) in parts.items()} or {"latent" if layer.is_dense else "kv": layer.tensor}
    if layer.has_halves:
        views = dict(zip("kv", layer.halves, strict=True))
    elif not parts and layer.tensor.shape[1] != spec.num_kv_heads:
        # The axis of heads has slots, such as one for K and one for V. Only some keep each head's slots together.
        by_head = getattr(spec, "kv_head_major_slots", False)
        slots = layer.tensor.unflatten(1, (spec.num_kv_heads if by_head else 1, -1)).unbind(2)
        views = {f"slot {index}": view for index, view in enumerate(slots)}
        shards = shards if by_head or shards == 1 else None
    dtype = None if layer.is_dense else packed_format(layer)
    return {name: shared(layer, view, dtype, shards, place) for name, view in views.items()}


def state_planes(layer: Layer, parts: dict[str, tuple[Any, int | None]], place: Place) -> dict[str, Plane]:
    states = list(dict.fromkeys(name.partition("/")[0] for name in parts))
    dtypes = dict(zip(states, getattr(layer.spec, "dtypes", ()), strict=False))
    planes = {}
    for name, (view, most_shards) in parts.items():
        shards: int | None = min(most_shards or place.size, place.size)
        if getattr(layer.spec, "tp_replicated", False):
            shards = 1
        elif name.isdigit() and place.size > 1:
            # vLLM numbers the states of which it does not know how they are sharded.
            shards = None
        typed = view.view(dtypes.get(name.partition("/")[0], view.dtype))
        planes[name] = shared(layer, typed, None, shards, place)
    return planes


def shared(layer: Layer, view: Any, dtype: str | None, shards: int | None, place: Place) -> Plane:
    """With no known `shards`, each rank's bytes are its own, and go only to a server with as many ranks."""
    if shards is None:
        shards = place.size
        dtype = f"{place.size} ranks of {dtype or view.dtype}"
    holders = place.size // shards
    return Plane(
        view,
        "SHND" if layer.group.is_slot else "BHND",
        dtype=dtype and dtype[:MAX_FORMAT],
        first_head=place.rank // holders * view.shape[1],
        replicas=max(1, holders * place.copies // layer.group.turns),
        opaque=not layer.has_rows,
    )


def packed_format(layer: Layer) -> str | None:
    """How a back end packs a page is its own business, so the peer needs the same one."""
    mode = layer.spec.kv_quant_mode.name
    if mode == "NONE" and layer.spec.dtype.is_floating_point and not layer.packing:
        return None
    backend = layer.module.get_attn_backend().get_name()
    return f"{str(layer.spec.dtype).removeprefix('torch.')} {mode} {backend} {layer.packing}".lower().strip()


def attention_shards(layer: Layer, config: Any, ranks: int) -> int | None:
    """Into how many different parts the ranks cut a layer's heads, or None if that cannot be told."""
    spec = layer.spec
    if spec.max_tp_shards is not None:
        return min(int(spec.max_tp_shards), ranks)
    if _versions.is_replicated(spec, layer.module, layer.group.is_slot):
        return 1
    if spec.num_kv_heads > 1 or ranks == 1:
        return ranks
    # One head on each rank: there may be as many heads as ranks, or fewer.
    model = config.speculative_config.draft_model_config if layer.is_draft else config.model_config
    counts = {count for count in head_counts(layer, model) if count <= ranks and ranks % count == 0}
    return counts.pop() if len(counts) == 1 else None


def head_counts(layer: Layer, model: Any) -> set[int]:
    """The numbers of KV heads that the model's configuration allows for a layer."""
    overrides = model.model_arch_config.per_layer_overrides or []
    if layer.number is not None and layer.number < len(overrides) and not layer.is_draft:
        return {model.model_arch_config[layer.number].total_num_kv_heads}
    given = model.hf_text_config.to_dict()
    named = {key: value for key, value in given.items() if re.search("(key_value|kv)_heads", key)}
    if "swa_num_key_value_heads" in named:
        windowed = getattr(layer.module, "sliding_window", None)
        return {named["swa_num_key_value_heads"] if windowed else model.get_total_num_kv_heads()}
    counts = [count for value in named.values() for count in (value if isinstance(value, list) else [value])]
    return {count for count in counts if type(count) is int and count > 0} | {model.get_total_num_kv_heads()}
