"""Memory for batch writes, and the fences that let peers write it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from . import _native
from ._arguments import count, numbers
from ._tensors import Export, Registration
from .errors import ArgumentError


class Segment(NamedTuple):
    """Memory by its address, which the caller keeps valid until its region is closed."""

    address: int
    nbytes: int
    device: int | None = None
    """A CUDA ordinal, or None for the host."""


Piece: TypeAlias = Export | Segment


class Region:
    """Registered memory. It is closed when it is dropped, or when a `with` block around it ends."""

    def __init__(self, node: _native.Node, memory: Any) -> None:
        self._registration = Registration()
        self._region = node.register(pieces_of(memory, self._registration))

    def grow(self, memory: Any) -> None:
        """Makes it larger. `memory` is as for `Fabric.register`, and must contain all of it. No batch is disturbed."""
        self._region.grow(pieces_of(memory, self._registration))

    def close(self) -> None:
        """Fails the batches that use it, and returns once nothing touches the memory."""
        self._region.close()
        self._registration.forget()

    def __enter__(self) -> "Region":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Fence:
    """Lets peers write under one id. It is closed when it is dropped, or when a `with` block around it ends."""

    def __init__(self, fence: _native.Fence) -> None:
        self._fence = fence

    def close(self) -> None:
        """Returns once no batch under its id can write another byte, which never depends on a peer."""
        self._fence.close()

    def __enter__(self) -> "Fence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def pieces_of(memory: Any, registration: Registration) -> list[Piece]:
    is_many = isinstance(memory, list | tuple) and not isinstance(memory, Segment)
    pieces = memory if is_many else [memory]
    return [piece_of(f"piece {index}", piece, registration) for index, piece in enumerate(pieces)]


def piece_of(title: str, piece: Any, registration: Registration) -> Piece:
    if not isinstance(piece, Segment):
        return registration.export(title, piece)
    return Segment(count("an address", piece.address), count("a size", piece.nbytes), ordinal(piece.device))


def ordinal(device: int | None) -> int | None:
    if device is not None and not (isinstance(device, int) and 0 <= device < 1 << 16):
        raise ArgumentError(f"the device is {device!r}, but must be a CUDA ordinal, or None for the host")
    return device


def columns_of(*columns: Iterable[SupportsIndex]) -> list[list[int]]:
    """A batch's sources, destinations and lengths."""
    lists = [numbers(column) for column in columns]
    if len({len(column) for column in lists}) > 1:
        sources, destinations, lengths = map(len, lists)
        raise ArgumentError(f"there are {sources} sources, {destinations} destinations and {lengths} lengths")
    for column in filter(None, lists):
        count("an address or a length", min(column))
        count("an address or a length", max(column))
    return lists
