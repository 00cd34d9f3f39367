"""A cache of several groups: how a caller describes it, and says where a request lies in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from ._arguments import count, table
from ._tensors import Export, Registration
from .errors import ArgumentError, TensorError

POOL_GROUP = "kv"


@dataclass(frozen=True, eq=False)
class Plane:
    """One tensor of a layer, such as its K, its scales or its recurrent state.

    Args:
        tensor: From PyTorch, NumPy or any DLPack source. It may be a strided view.
        axes: A letter for each axis: B pages or S slots, N a page's rows, H the axis on which ranks share it, and last
            any number of D, for contiguous elements.
        dtype: The name of the element format, if the tensor's own type only stands in for it. Any name will do.
        first_head: The model's number for the first index of H that this rank holds.
        replicas: How many ranks of this worker hold these same heads.
        opaque: Moves pages only whole, because a token's bytes do not lie in its row alone.
    """

    tensor: Any
    axes: str
    _: KW_ONLY
    dtype: str | None = None
    first_head: int = 0
    replicas: int = 1
    opaque: bool = False


class Stripe(NamedTuple):
    """Under context parallelism, `ranks` ranks take turns to hold `tokens` positions each, and this is `rank`."""

    tokens: int
    ranks: int
    rank: int


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that share a page table, or a slot.

    Args:
        layers: Each layer's planes. Peers match both by name, whatever group they keep them in.
        block_tokens: The tokens of a page. The default is the size of N in the first plane.
        stripe: The positions that this rank holds, if not all.
    """

    layers: Mapping[str, Mapping[str, Plane]]
    _: KW_ONLY
    block_tokens: int | None = None
    stripe: Stripe | None = None


@dataclass(frozen=True)
class Table:
    """Where a request lies in one group, if a plain list of pages does not say it all.

    Args:
        pages: The pages from position 0, or the one slot.
        tokens: The length of the sequence in this group. The default is the call's `tokens`.
        start: The positions before it do not move: a receiver has them or needs none, and a sender lacks them. The
            default is the call's `cached`. A receiver's slot is filled whatever its start.
        needed: What a receiver cannot do without. The default is all from `start` on.
    """

    pages: Iterable[SupportsIndex]
    _: KW_ONLY
    tokens: int | None = None
    start: int | None = None
    needed: range | None = None


Pages: TypeAlias = Iterable[SupportsIndex] | Mapping[str, Iterable[SupportsIndex] | Table]
Row: TypeAlias = tuple[list[int], int, int, tuple[int, int] | None]
Location: TypeAlias = tuple[list[int], int, int] | list[Row]


class ExportedPlane(NamedTuple):
    layer: str
    name: str
    tensor: Export
    axes: str
    dtype: str | None
    first_head: int
    replicas: int
    opaque: bool


class ExportedGroup(NamedTuple):
    name: str
    block_tokens: int | None
    stripe: tuple[int, ...] | None
    planes: list[ExportedPlane]


def export_groups(groups: Mapping[str, Group], registration: Registration) -> list[ExportedGroup]:
    if not groups:
        raise TensorError("there is no group; give one or more")
    return [export_group(name, group, registration) for name, group in groups.items()]


def export_group(name: str, group: Group, registration: Registration) -> ExportedGroup:
    if not isinstance(name, str) or not isinstance(group, Group) or not isinstance(group.layers, Mapping):
        raise TensorError(f"{name!r} must be text that names a kvfabric.Group, with a dict of layers")
    exported = []
    for layer, planes in group.layers.items():
        if not isinstance(layer, str) or not isinstance(planes, Mapping) or not planes:
            raise TensorError(f"layer {layer!r} must be text that names a dict of one or more planes")
        exported += [export_plane(layer, *named, registration) for named in planes.items()]
    block_tokens = None if group.block_tokens is None else count("block_tokens", group.block_tokens)
    if group.stripe is not None and not (isinstance(group.stripe, tuple) and len(group.stripe) == len(Stripe._fields)):
        raise ArgumentError(f"the stripe of group {name!r} must be a kvfabric.Stripe(tokens, ranks, rank)")
    stripe = group.stripe and tuple(count("a number of the stripe", number) for number in group.stripe)
    return ExportedGroup(name, block_tokens, stripe, exported)


def export_plane(layer: str, name: str, plane: Plane, registration: Registration) -> ExportedPlane:
    title = f"plane {name!r} of layer {layer!r}"
    if not isinstance(name, str) or not isinstance(plane, Plane):
        raise TensorError(f"{title} must be text that names a kvfabric.Plane")
    return ExportedPlane(
        layer=layer,
        name=name,
        tensor=registration.export(title, plane.tensor),
        axes=plane.axes,
        dtype=plane.dtype,
        first_head=count("first_head", plane.first_head),
        replicas=count("replicas", plane.replicas),
        opaque=bool(plane.opaque),
    )


class Names:
    """The names of a fabric's groups and layers, which the native module knows by number."""

    def __init__(self, groups: Mapping[str, Group] | None) -> None:
        self.groups = [POOL_GROUP] if groups is None else list(groups)
        layers = [layer for group in (groups or {}).values() for layer in group.layers]
        self.layers = {name: number for number, name in enumerate(layers)}

    def layer(self, layer: int | str) -> int:
        if not isinstance(layer, str) and self.layers:
            raise ArgumentError(f"the layer is {layer!r}, but layers in groups go by name; give it as text")
        if not isinstance(layer, str):
            return count("the layer", layer)
        if layer not in self.layers:
            raise ArgumentError(f"there is no layer named {layer!r}")
        return self.layers[layer]

    def to_send(self, pages: Pages, tokens: int, skipped: Sequence[int] = ()) -> Location:
        """A group that is left out has no pages yet. Each group's first `skipped` pages are not read."""
        if isinstance(pages, Mapping):
            pages = {name: Table([], tokens=0) for name in self.groups} | dict(pages)
        return self.to_receive(pages, tokens, 0, skipped)

    def to_receive(self, pages: Pages, tokens: int, cached: int, skipped: Sequence[int] = ()) -> Location:
        skipped = skipped or [0] * len(self.groups)
        count("tokens", tokens)
        count("cached", cached)
        if isinstance(pages, Table):
            raise ArgumentError(f"a Table needs its group's name; give a dict such as {{{self.groups[0]!r}: table}}")
        if not isinstance(pages, Mapping):
            return table(pages, skipped[0]), tokens, cached
        if set(pages) != set(self.groups):
            raise ArgumentError(f"there are pages for {list(pages)}, but the groups are {self.groups}")
        return [row_of(pages[name], tokens, cached, skip) for name, skip in zip(self.groups, skipped, strict=True)]


def row_of(pages: Iterable[SupportsIndex] | Table, tokens: int, cached: int, skipped: int) -> Row:
    given = pages if isinstance(pages, Table) else Table(pages)
    if not isinstance(given.pages, Iterable):
        raise ArgumentError(f"a group's pages are {given.pages!r}, but must be a list, also for one slot")
    if not isinstance(given.needed, range | None):
        raise ArgumentError(f"a table's needed is {given.needed!r}, but must be a range")
    end = tokens if given.tokens is None else count("a table's tokens", given.tokens)
    start = min(cached, end) if given.start is None else count("a table's start", given.start)
    if given.tokens is None and cached > tokens:
        raise ArgumentError(f"cached is {cached}, but there are only {tokens} tokens")
    needed = None if given.needed is None else (count("needed", given.needed.start), count("needed", given.needed.stop))
    return table(given.pages, skipped), end, start, needed
