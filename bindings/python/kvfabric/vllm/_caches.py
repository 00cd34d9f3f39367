"""One rank's cache tensors as a fabric. Where vLLM keeps some in host memory, each device has its own."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from .. import _cache
from .._cache import POOL_GROUP, Stripe, Table
from .._fabric import Fabric
from ..errors import ArgumentError, Error
from ._groups import Group
from ._layer import Layer
from ._messages import Blocks, Chunk
from ._mirror import add_mirrors, name_packings
from ._peers import Peers
from ._planes import Place, planes_of
from ._scratch import Scratch
from ._settings import Settings

logger = init_logger("vllm.kvfabric")


@dataclass
class Paging:
    """How one group's blocks become the fabric's pages."""

    name: str
    """The fabric's name for the group."""
    group: Group
    layers: list[Layer]
    split: int
    """The pages in each of vLLM's blocks."""
    stripe: Stripe

    @property
    def page_tokens(self) -> int:
        return self.group.block_tokens // self.split

    def check_turns(self) -> None:
        tokens, ranks, _ = self.stripe
        if ranks > 1 and tokens % self.page_tokens and not all(layer.has_rows for layer in self.layers):
            raise ArgumentError(
                "this model's packed pages move whole, so context-parallel ranks must take turns by pages; "
                f"give --cp-kv-cache-interleave-size {self.group.block_tokens}"
            )

    def pages(self, blocks: list[int]) -> list[int]:
        if self.split == 1:
            return blocks
        return [self.split * block + part for block in blocks for part in range(self.split)]

    def held_before(self, position: int) -> int:
        """How many of the earlier positions this rank holds."""
        tokens, ranks, rank = self.stripe
        rounds, rest = divmod(position, tokens * ranks)
        return rounds * tokens + min(max(rest - rank * tokens, 0), tokens)

    def pages_between(self, blocks: list[int], start: int, end: int) -> list[int]:
        if start >= end:
            return []
        first = self.held_before(start) // self.page_tokens
        return self.pages(blocks)[first : -(-self.held_before(end) // self.page_tokens)]


class Cache:
    """The layers on one device."""

    def __init__(self, config: Any, settings: Settings, place: Place, layers: list[Layer]) -> None:
        if settings.mirror:
            add_mirrors(layers)
        else:
            name_packings(layers)
        self.layers = layers
        self.pagings: list[Paging] = []
        for group in {layer.group.index: layer.group for layer in layers}.values():
            members = [layer for layer in layers if layer.group is group]
            stripe = Stripe(config.parallel_config.cp_kv_cache_interleave_size, group.turns, place.turn % group.turns)
            first = members[0]
            split = 1 if group.is_slot else first.spec.num_states // first.tensor.shape[2]
            self.pagings.append(Paging(str(group.index), group, members, split, stripe))
            self.pagings[-1].check_turns()
        self.model = model_name(config, settings)
        if packed := [layer for layer in layers if layer.packing]:
            self.model += f", mirror false with blocks of {packed[0].group.block_tokens}"
        self.fabric = self.start(config, settings, place)
        self.scratch = self.make_scratch()
        self.peers = Peers(self.fabric)
        self.own_stream = torch.cuda.Stream() if layers[0].tensor.is_cuda else None

    def start(self, config: Any, settings: Settings, place: Place) -> Fabric:
        planes = {layer.name: planes_of(layer, config, place) for layer in self.layers}
        options: dict[str, Any] = settings.of_fabric | {"model": self.model}
        if is_pool(self.layers, planes):
            # As a pool, it can also meet a connector that speaks protocol 1.0.
            self.pagings[0].name = POOL_GROUP
            first = self.layers[0]
            plane = next(iter(planes[first.name].values()))
            options |= {"first_layer": first.number, "first_head": plane.first_head, "replicas": plane.replicas}
            tensors = [layer.halves if layer.has_halves else layer.tensor for layer in self.layers]
            return Fabric(tensors, axes="BHND", **options)
        groups = {}
        for paging in self.pagings:
            is_paged = not paging.group.is_slot
            groups[paging.name] = _cache.Group(
                {layer.shared_name: planes[layer.name] for layer in paging.layers},
                block_tokens=paging.page_tokens if is_paged else None,
                stripe=paging.stripe if is_paged else None,
            )
        return Fabric(groups, **options)

    def make_scratch(self) -> Scratch | None:
        """Hand-offs need none, so a server starts without. vLLM raises an assertion if it finds no CUDA runtime."""
        try:
            return Scratch(self.fabric, self.layers[0].tensor.device)
        except (Error, RuntimeError, OSError, AssertionError) as error:
            logger.warning("This rank's links cannot be probed, as it got no memory for that: %s", error)
            return None

    def close(self) -> None:
        self.fabric.close()
        if self.scratch:
            self.scratch.close()

    def known_as(self, place: int) -> int | str:
        """What the fabric calls a layer."""
        return place if self.pagings[0].name == POOL_GROUP else self.layers[place].shared_name

    def tables(self, groups: dict[int, Blocks]) -> dict[str, Table]:
        tables = {}
        for paging in self.pagings:
            blocks = groups.get(paging.group.index, Blocks())
            needed = range(blocks.needed_from, blocks.end)
            tables[paging.name] = Table(paging.pages(blocks.ids), tokens=blocks.end, start=blocks.start, needed=needed)
        return tables

    def token_bytes(self) -> int:
        """What each further token adds."""
        paged = [(paging, layer) for paging in self.pagings if not paging.group.is_slot for layer in paging.layers]
        return int(sum(layer.tensor[0].nbytes * paging.split // paging.group.span for paging, layer in paged))

    @torch.inference_mode()
    def unpack(self, place: int, chunk: Chunk) -> None:
        """Brings what a step has written of one layer into its mirror, if it has one."""
        layer = self.layers[place]
        if layer.mirror and (blocks := chunk.groups.get(layer.group.index)):
            paging = next(paging for paging in self.pagings if paging.group is layer.group)
            layer.mirror.unpack(paging.pages_between(blocks.ids, max(chunk.start, blocks.start), chunk.end))

    def unpack_all(self, groups: dict[int, Blocks]) -> None:
        """Brings whole blocks of every layer into their mirrors."""
        for place, layer in enumerate(self.layers):
            if layer.mirror and (blocks := groups.get(layer.group.index)):
                self.unpack(place, Chunk(0, blocks.start, blocks.end, groups, None))

    @torch.inference_mode()
    def pack(self, paging: Paging, blocks: Blocks) -> None:
        """Brings what has landed in a group's mirrors into vLLM's cache."""
        if mirrors := [layer.mirror for layer in paging.layers if layer.mirror]:
            pages = paging.pages_between(blocks.ids, blocks.start, len(blocks.ids) * paging.group.span)
            for mirror in mirrors:
                mirror.pack(pages if blocks.start < blocks.end else [])

    def zero_tails(self, groups: dict[int, Blocks], needed: bool) -> None:
        """vLLM leaves a loaded block as it was. Past the last token, another group's bytes could then read as NaN."""
        for paging in self.pagings:
            blocks = groups.get(paging.group.index, Blocks())
            if needed and not paging.group.is_slot and blocks.start < blocks.end:
                self.zero(paging, blocks.ids, range(blocks.end, len(blocks.ids) * paging.group.span))

    @torch.inference_mode()
    def zero(self, paging: Paging, blocks: list[int], positions: range) -> None:
        """Zeroes the rows and the opaque pages that lie wholly within these positions."""
        start = paging.held_before(positions.start)
        end = paging.held_before(positions.stop)
        pages = paging.pages(blocks)
        with self.at_once():
            for layer in paging.layers:
                tensor = layer.mirror.plain if layer.mirror else layer.tensor
                units = tensor.shape[-2] if layer.has_rows else 1
                first = -(-start * units // paging.page_tokens)
                last = end * units // paging.page_tokens
                for page in range(first // units, -(-last // units)):
                    rows = slice(max(first - page * units, 0), last - page * units) if layer.has_rows else slice(None)
                    tensor[pages[page], ..., rows, :].zero_()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Queued behind the model's kernels, a write could come after its block had gone to another load."""
        if self.own_stream is None:
            yield
            return
        with torch.cuda.stream(self.own_stream):
            yield
        self.own_stream.synchronize()


def register(
    config: Any, settings: Settings, place: Place, groups: list[Group], tensors: dict[str, Any]
) -> list[Cache]:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise ArgumentError(f"kvfabric reaches CUDA and host memory, but not that of {current_platform.device_name}")
    layers = [layer for group in groups for layer in layers_of(config, group, tensors)]
    # Peers know a layer by its number, as in a pool, unless another cache or a draft's layer could have it too.
    uses = Counter(layer.number for layer in layers)
    by_device: dict[Any, list[Layer]] = {}
    for layer in layers:
        if layer.number is not None and uses[layer.number] == 1 and not has_draft(config):
            layer.shared_name = str(layer.number)
        by_device.setdefault(layer.tensor.device, []).append(layer)
    return [Cache(config, settings.for_device(index), place, some) for index, some in enumerate(by_device.values())]


def layers_of(config: Any, group: Group, tensors: dict[str, Any]) -> list[Layer]:
    """In the order in which they run."""
    modules = config.compilation_config.static_forward_context
    layers = []
    for name, spec in group.specs.items():
        if name not in tensors or getattr(modules.get(name), "kv_sharing_target_layer_name", None):
            continue
        # MLA's cache may come with no axis of heads.
        tensor = tensors[name].unsqueeze(1) if tensors[name].dim() == 3 else tensors[name]
        if tensor.dim() != 4:
            raise ArgumentError(f"the cache of {name} has the shape {list(tensor.shape)}, and not [B, H, N, C]")
        layer = Layer(name, spec, modules.get(name), group, tensor, shared_name=name)
        layer.is_draft = has_draft(config) and not is_of_target(layer, config)
        layers.append(layer)
    return sorted(layers, key=lambda layer: (layer.is_draft, layer.number or 0, layer.name))


def has_draft(config: Any) -> bool:
    """Whether a draft model has weights, and so may have layers in the cache."""
    speculation = config.speculative_config
    return bool(speculation) and not any(word in speculation.method for word in ("ngram", "suffix", "custom"))


def is_of_target(layer: Layer, config: Any) -> bool:
    """A draft's layers have a prefix of their own, or numbers that go on from the target's."""
    is_apart = any(word in layer.stack for word in ("draft", "mtp"))
    return not is_apart and (layer.number or 0) < config.model_config.get_total_num_hidden_layers()


def is_pool(layers: list[Layer], planes: dict[str, dict[str, _cache.Plane]]) -> bool:
    """Whether they are one group of consecutive layers with the same plain K and V."""

    def shape(layer: Layer) -> object:
        shares = [(name, plane.dtype, plane.first_head, plane.replicas) for name, plane in planes[layer.name].items()]
        return layer.group.index, layer.tensor.shape, layer.tensor.stride(), layer.tensor.dtype, shares

    first = layers[0]
    is_plain = all(layer.is_dense and shape(layer) == shape(first) for layer in layers)
    in_order = all(layer.shared_name == str((first.number or 0) + index) for index, layer in enumerate(layers))
    has_format = any(plane.dtype for plane in planes[first.name].values())
    return is_plain and in_order and not has_format and first.group.turns == 1


def model_name(config: Any, settings: Settings) -> str:
    """Each fact that the two servers must share, and that their planes do not show."""
    model = config.model_config.model
    name = f"vLLM: {settings.model or model}, KV dtype {config.cache_config.cache_dtype}"
    if (window_dtype := getattr(config.cache_config, "sliding_window_cache_dtype", None)) not in (None, "auto"):
        name += f", window dtype {window_dtype}"
    if has_draft(config):
        speculation = config.speculative_config
        draft = speculation.draft_model_config
        weights = settings.draft_model or ("its own" if draft.model == model else f"{draft.model}@{draft.revision}")
        taps = getattr(draft.hf_config, "eagle_aux_hidden_state_layer_ids", None)
        dtype = speculation.kv_cache_dtype or config.cache_config.cache_dtype
        name += f", draft {speculation.method} of {weights} with KV dtype {dtype}, from layers {taps}"
    return name


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream) if current_platform.is_cuda() else 0
