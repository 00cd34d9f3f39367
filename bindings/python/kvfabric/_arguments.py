"""From what callers pass to what the native module takes."""

import hashlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex, cast

from .errors import ArgumentError, Error, PageError


class Stream(Protocol):
    """Such as a `torch.cuda.Stream`."""

    @property
    def cuda_stream(self) -> int: ...


def handoff_id(id: int | str) -> int:
    if isinstance(id, str):
        return int.from_bytes(hashlib.blake2b(id.encode(errors="surrogatepass"), digest_size=16).digest(), "big")
    if not 0 <= id < 1 << 128:
        raise ArgumentError(f"the id is {id}, but must be text, or a number from 0 to 2**128 - 1")
    return id


def with_own_id(error: Error, id: int | str | None) -> Error:
    """The native module knows a text id only by its hash."""
    if isinstance(id, str):
        error.args = (str(error).replace(str(handoff_id(id)), repr(id)),)
    return error


def count(name: str, value: int) -> int:
    if not 0 <= value < 1 << 63:
        raise ArgumentError(f"{name} is {value}, but must be between 0 and 2**63 - 1")
    return value


def numbers(given: Iterable[SupportsIndex]) -> list[int]:
    return list(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))


def table(pages: Iterable[SupportsIndex], skipped: int = 0) -> list[int]:
    """Without its first `skipped` pages."""
    if skipped:
        can_slice = isinstance(pages, list | tuple | range) or hasattr(pages, "tolist")
        pages = cast(Any, pages)[skipped:] if can_slice else itertools.islice(pages, skipped, None)
    ids = numbers(pages)
    for page in (min(ids), max(ids)) if ids else ():
        if not 0 <= page < 1 << 32:
            raise PageError(f"page {page} is out of range")
    return ids


def stream_handle(stream: Stream | int) -> int:
    return count("the stream", stream if isinstance(stream, int) else stream.cuda_stream)
