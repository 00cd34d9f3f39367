"""A copy of the cache in plain order, for vLLM's CPU back end.

That back end transposes and packs K and V inside a block, in a way that depends on the CPU and on the block size, and
the tensors' shape does not show it. So blocks are unpacked before they are sent, and packed once they have landed.
Servers that pack alike can do without the copy, and move their pages whole.
"""

import copy
import hashlib
from functools import cached_property
from typing import Any

import torch

from .._tensors import allocate
from ._layer import Layer

# The integers below this are exact in every dtype that the cache may have.
RADIX = 8


class Packing:
    """How the back end arranges one block, found by having it write a block of numbered elements."""

    def __init__(self, layer: Layer) -> None:
        self.plain_places = find_plain_places(layer)
        self.packed_places = self.plain_places.argsort().int()
        _, heads, tokens, elements = layer.tensor.shape
        plain = torch.arange(len(self.plain_places)).view(1, heads, 2, tokens, elements // 2)
        packed = self.plain_places.view_as(plain)
        # The usual case is worth knowing, since a transposing copy is several times faster than a gather.
        self.transposes_keys = all(map(torch.equal, plain.unbind(2), as_plain(packed)))
        self.heads = heads

    @cached_property
    def name(self) -> str:
        """Heads that are each packed alike give one name, however many a rank has."""
        moves = self.plain_places - torch.arange(len(self.plain_places))
        within_heads = moves.view(self.heads, -1).unique(dim=0)
        return hashlib.blake2b(within_heads.numpy().tobytes(), digest_size=4).hexdigest()


def as_plain(packed: Any) -> tuple[Any, Any]:
    """K and V of blocks `[B, H, 2, N, D]` whose keys lie transposed."""
    keys, values = packed.unbind(2)
    return keys.flatten(2).unflatten(2, (keys.shape[3], keys.shape[2])).transpose(2, 3), values


def find_plain_places(layer: Layer) -> Any:
    """For each packed element of a block, its place in `[H, 2, N, D]`."""
    _, heads, tokens, elements = layer.tensor.shape
    attention = copy.copy(layer.module)
    attention._k_scale_float = attention._v_scale_float = 1.0
    stored = layer.tensor.dtype
    if layer.tensor.element_size() == 1:
        stored = torch.float8_e5m2 if attention.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    numbers = torch.arange(heads * tokens * elements).view(heads, 2, tokens, elements // 2)
    places = torch.zeros(numbers.numel(), dtype=torch.int32)
    weight = 1
    while weight < numbers.numel():
        digits = (numbers // weight % RADIX).to(attention.dtype).permute(1, 2, 0, 3).contiguous()
        block = torch.zeros(1, heads, tokens, elements, dtype=layer.tensor.dtype)
        attention.impl.do_kv_cache_update(attention, digits[0], digits[1], block, torch.arange(tokens))
        places += weight * block.view(stored).flatten().float().int()
        weight *= RADIX
    return places


class Mirror:
    """One layer's. `plain` is `[B, H, 2, N, D]`, so that a head's K, and its V, are each one run of a block."""

    def __init__(self, cache: Any, memory: Any, packing: Packing) -> None:
        blocks, heads, tokens, elements = cache.shape
        self.packing = packing
        self.packed = cache.view(blocks, heads, 2, tokens, elements // 2)
        self.plain = memory.view(cache.dtype).view_as(self.packed)
        self.pairs = list(zip(self.plain.unbind(2), as_plain(self.packed), strict=True))

    def unpack(self, blocks: list[int]) -> None:
        for run in runs_of(blocks):
            if self.packing.transposes_keys:
                for plain, packed in self.pairs:
                    plain[run].copy_(packed[run])
            else:
                self.plain[run].flatten(1).copy_(self.packed[run].flatten(1)[:, self.packing.packed_places])

    def pack(self, blocks: list[int]) -> None:
        for run in runs_of(blocks):
            if self.packing.transposes_keys:
                for plain, packed in self.pairs:
                    packed[run].copy_(plain[run])
            else:
                self.packed[run].flatten(1).copy_(self.plain[run].flatten(1)[:, self.packing.plain_places])


def runs_of(blocks: list[int]) -> list[slice]:
    """Neighbouring blocks are copied in one call."""
    runs: list[slice] = []
    for block in sorted(blocks):
        if runs and runs[-1].stop == block:
            runs[-1] = slice(runs[-1].start, block + 1)
        else:
            runs.append(slice(block, block + 1))
    return runs


def add_mirrors(layers: list[Layer]) -> None:
    """Gives one to each layer that needs it. Layers that lie in the same memory share their mirror's too."""
    packed = packed_layers(layers)
    sizes = {layer.tensor.data_ptr(): 0 for layer, _ in packed}
    for layer, _ in packed:
        sizes[layer.tensor.data_ptr()] = max(sizes[layer.tensor.data_ptr()], layer.tensor.nbytes)
    if not sizes:
        return
    memory = torch.frombuffer(allocate(sum(sizes.values())), dtype=torch.uint8)
    parts = dict(zip(sizes, memory.split(list(sizes.values())), strict=True))
    for layer, packing in packed:
        part = parts[layer.tensor.data_ptr()][: layer.tensor.nbytes]
        layer.mirror = Mirror(layer.tensor, part, packing)


def name_packings(layers: list[Layer]) -> None:
    """In place of mirrors. The name goes into the layer's format, so a peer that packs otherwise is refused."""
    for layer, packing in packed_layers(layers):
        layer.packing = packing.name


def packed_layers(layers: list[Layer]) -> list[tuple[Layer, Packing]]:
    packings: dict[object, Packing] = {}
    packed = []
    for layer in layers:
        if layer.has_halves and layer.module.get_attn_backend().get_name() == "CPU_ATTN":
            kind = (layer.tensor.shape[1:], layer.tensor.dtype, layer.module.kv_cache_dtype)
            if kind not in packings:
                packings[kind] = Packing(layer)
            packed.append((layer, packings[kind]))
    return packed
