"""One of SGLang's pools in host memory, whose pages go to and come from the stores with no copy in between."""

import ctypes
import logging
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from .._cache import Group, Plane
from .._fabric import Fabric
from .._store import Store
from ..errors import ArgumentError, Error

logger = logging.getLogger("sglang.kvfabric")
GROUP = "pages"
# For one batch. SGLang's prefetch policy decides how long a request waits for it.
TIMEOUT = 10.0


class HostPool:
    """To the fabric, each page is one token."""

    def __init__(self, pool: Any, model: str, stores: str, network: dict[str, Any]) -> None:
        self.pool = pool
        self.span: int = l3_page_span(pool)
        self.salt = ""
        self.fabric: Fabric | None = None
        # A model whose KV lies in other pools has one that only numbers the pages.
        if getattr(pool, "kv_buffer", True) is not None:
            layers = {str(number): {"bytes": Plane(part, "BNHD")} for number, part in enumerate(self.parts())}
            self.fabric = Fabric({GROUP: Group(layers)}, model=model, **network)
            self.store = Store(self.fabric, stores)

    def parts(self) -> list[Any]:
        """A view for each piece of memory that a page has, such as its K and its V."""
        pages = getattr(self.pool, "logical_size", self.pool.size) // self.span
        firsts, sizes = self.places(0)
        seconds, _ = self.places(min(1, pages - 1))
        lasts, _ = self.places(pages - 1)
        parts = []
        for first, second, last, size in zip(firsts, seconds, lasts, sizes, strict=True):
            stride = second - first
            if last != first + (pages - 1) * stride or (pages > 1 and stride < size):
                raise ArgumentError(f"the pages of SGLang's {type(self.pool).__name__} are not evenly spaced")
            memory = torch.frombuffer((ctypes.c_uint8 * (last + size - first)).from_address(first), dtype=torch.uint8)
            parts.append(memory.as_strided((pages, 1, 1, size), (stride or size, size, size, 1)))
        return parts

    def places(self, page: int) -> tuple[list[int], list[int]]:
        """The addresses and the sizes of its pieces."""
        try:
            addresses, sizes = self.pool.get_page_buffer_meta(torch.arange(page * self.span, (page + 1) * self.span))
        except (NotImplementedError, ValueError) as error:
            raise ArgumentError(f"the kvfabric store cannot reach this pool's pages: {error}") from error
        return flat(addresses), flat(sizes)

    def has(self, names: list[str]) -> list[bool]:
        if self.fabric is None:
            return [True] * len(names)
        return self.store.look_up(self.store.keys(names, salt=self.salt)).wait().has(GROUP)

    def get(self, names: list[str], indices: Any) -> list[bool]:
        return self.move("get", names, indices)

    def put(self, names: list[str], indices: Any) -> list[bool]:
        return self.move("put", names, indices)

    def move(self, verb: str, names: list[str], indices: Any) -> list[bool]:
        if self.fabric is None or not names:
            return [True] * len(names)
        try:
            pages = {GROUP: indices[:: self.span] // self.span}
            getattr(self.store, verb)(self.store.keys(names, salt=self.salt), pages, len(names), timeout=TIMEOUT).wait()
        except Error as error:
            logger.warning("The store could not %s %d pages: %s", verb, len(names), error)
            return [False] * len(names)
        return [True] * len(names)

    def close(self) -> None:
        if self.fabric:
            self.fabric.close()


def flat(items: list[Any]) -> list[int]:
    """A pool with scales lists each piece together with those."""
    return [number for item in items for number in (item if isinstance(item, list | tuple) else [item])]
