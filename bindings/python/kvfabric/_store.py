"""The client of the stores that keep blocks after their worker has evicted them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from . import _native
from ._arguments import count, numbers
from ._cache import Location, Pages
from ._fabric import Fabric, as_settings
from ._native import Keys
from ._pending import Pending
from .errors import ArgumentError

logger = logging.getLogger("kvfabric")


@dataclass(frozen=True)
class StoreStatus:
    """One of a client's stores, as it is now."""

    address: str
    up: bool
    description: str
    """The lane by which it is reached, or why it is down."""
    capacity_nbytes: int


@dataclass(frozen=True)
class Loaded:
    """What a get or a load ends with."""

    blocks: int
    """The blocks before this one are whole. If a load with a slot stops early, none of its own count."""
    nbytes: int
    stopped: str | None
    """Why a `load` stopped early, if it did."""


class Found:
    """Which blocks the stores had for every rank. One may be evicted before it is loaded, unless it is pinned."""

    blocks: int
    """The longest prefix whose whole state is there. A sliding window needs less, which `has` can tell."""

    def __init__(self, found: _native.Found, asked: int) -> None:
        self._found = found
        self._asked = asked
        self.blocks = found.blocks()

    def has(self, group: str) -> list[bool]:
        """For each key, whether this group has its block. Plain tensors are the group "kv"."""
        return list(map(bool, self._found.mask(group, self._asked)))

    def load_seconds(self, start: int, end: int) -> float:
        """How long it would take to load what is there of these blocks, by the measured rates of links and media."""
        return self._found.load_seconds(count("start", start), min(count("end", end), self._asked))

    def worth_loading(self, block_seconds: float, cached_blocks: int = 0) -> range:
        """The blocks to load so that the prefix is there soonest, if one takes `block_seconds` to compute.

        Compute those before the range while it loads. It is empty if computing all is fastest.
        """
        return range(*self._found.worth_loading(count("cached_blocks", cached_blocks), block_seconds))

    def __repr__(self) -> str:
        return f"Found(blocks={self.blocks})"


class Store:
    """One fabric's way to its stores. A store that is down or slow makes its keys miss.

    It returns once each store has been tried, and keeps dialling those that are down. It is closed with its fabric.
    Every call takes a sequence's keys from position 0, one for each block.

    Args:
        stores: Entries with commas between them: "HOST[:PORT]", "dns+NAME[:PORT]", "file:PATH" or "etcd:PREFIX".
        block_tokens: The tokens that one key stands for. The default is the fewest that are whole pages in every group.
        look_up_timeout: The seconds after which a look-up does without a store's answer.
    """

    block_tokens: int
    rank: int
    """What the stores know its fabric by, for `for_ranks`."""

    def __init__(
        self, fabric: Fabric, stores: str, *, block_tokens: int | None = None, look_up_timeout: float = 0.1
    ) -> None:
        if not isinstance(fabric, Fabric):
            raise ArgumentError(f"{fabric!r} is no fabric; give the one whose pages are to be saved and loaded")
        self._start(_native.Store(fabric._node, listing(stores, block_tokens, look_up_timeout)), fabric)

    @classmethod
    def for_ranks(
        cls,
        ranks: Sequence[int],
        stores: str,
        *,
        model: str,
        block_tokens: int,
        look_up_timeout: float = 0.1,
        **settings: Any,
    ) -> "Store":
        """A client with no cache, such as a scheduler's. It finds only what all the `ranks` of a worker can load.

        `ranks` has the `rank` of each one's own client, which changes with its fabric. The model, the block size and
        the key among the settings must be theirs.
        """
        if not all(isinstance(rank, int) and 1 << 32 <= rank < 1 << 128 for rank in ranks):
            raise ArgumentError(f"the ranks are {ranks!r:.100}; give the `rank` of each one's own client")
        store = cls.__new__(cls)
        network = as_settings(settings | {"model": model})
        store._start(
            _native.Store.for_ranks(list(ranks), network, listing(stores, block_tokens, look_up_timeout)), None
        )
        return store

    def keys(self, names: Iterable[bytes | str], *, adapter: bytes | str = "", salt: bytes | str = "") -> Keys:
        """A key for each of your own names. A name must stand for its block and all that come before it.

        Only calls with the same model, adapter and salt share blocks.
        """
        if isinstance(names, str | bytes):
            raise ArgumentError("the names must be a list, with one for each block")
        return self._client.keys(list(map(as_bytes, names)), as_bytes(adapter), as_bytes(salt))

    def keys_of_tokens(
        self, tokens: Iterable[SupportsIndex], *, adapter: bytes | str = "", salt: bytes | str = ""
    ) -> Keys:
        """A key for each whole block of these token ids."""
        ids = numbers(tokens)
        if ids and not (min(ids) >= 0 and max(ids) < 1 << 32):
            raise ArgumentError("a token id must be a number from 0 to 2**32 - 1")
        return self._client.keys_of_tokens(ids, as_bytes(adapter), as_bytes(salt))

    def look_up(self, keys: Keys) -> Pending[Found]:
        """Asks which blocks the stores have. Those count as used."""
        return self._finding(self._client.look_up(checked(keys)), keys)

    def prefetch(self, keys: Keys) -> Pending[Found]:
        """Like `look_up`, but the stores then bring the blocks into their memory, for a get that is to come."""
        return self._finding(self._client.prefetch(checked(keys)), keys)

    def pin(self, keys: Keys, seconds: float) -> Pending[Found]:
        """Keeps the blocks from being evicted for up to 7 days, and gives those that are pinned. 0 ends a pin."""
        return self._finding(self._client.pin(checked(keys), seconds), keys)

    def put(self, keys: Keys, pages: Pages, tokens: int, *, timeout: float = 30.0) -> Pending[int]:
        """Saves the whole blocks among `tokens` tokens that no store has yet, and gives the bytes that it sent.

        The blocks must be written already, also on a GPU, and stay as they are until it has ended. It sends nothing
        while one of the fabric's hand-offs does. A slot is saved with the block at whose end it stands.
        """
        location = self._pages_of()._names.to_send(pages, tokens)
        return Pending(self._client.put(self._covering(keys, tokens), location, timeout), int)

    def get(self, keys: Keys, pages: Pages, tokens: int, *, cached: int = 0, timeout: float = 30.0) -> Pending[Loaded]:
        """Fills the whole blocks among `tokens` tokens: all of them, or it raises `MissError`.

        It starts with the page in which the position `cached` lies.
        """
        return Pending(
            self._client.get(self._covering(keys, tokens), self._to_fill(pages, tokens, cached), timeout), loaded_of
        )

    def load(self, keys: Keys, pages: Pages, tokens: int, seconds: float, *, cached: int = 0) -> Pending[Loaded]:
        """Like `get`, but it stops once it is slower than computing, which would take `seconds` for all the blocks.

        A miss is no error: the result says how many blocks are whole.
        """
        return Pending(
            self._client.load(self._covering(keys, tokens), self._to_fill(pages, tokens, cached), seconds), loaded_of
        )

    def stores(self) -> list[StoreStatus]:
        """Each store that is listed now."""
        return [StoreStatus(*status) for status in self._client.stores()]

    def close(self) -> None:
        """Cancels what is under way, and leaves the stores."""
        self._native.close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, native: _native.Store, fabric: Fabric | None) -> None:
        self._native = native
        self._fabric = fabric
        self.rank, self.block_tokens = self._client.facts()

    @property
    def _client(self) -> _native.Store:
        """Each use first logs which stores have come or gone."""
        for sentence in self._native.take_log():
            logger.warning("%s", sentence)
        return self._native

    def _finding(self, operation: _native.Operation, keys: Keys) -> Pending[Found]:
        return Pending(operation, lambda found: Found(found, len(keys)))

    def _covering(self, keys: Keys, tokens: int) -> Keys:
        if len(checked(keys)) < tokens // self.block_tokens:
            raise ArgumentError(f"{tokens} tokens need {tokens // self.block_tokens} keys, but there are {len(keys)}")
        return keys

    def _pages_of(self) -> Fabric:
        if self._fabric is None:
            raise ArgumentError("a client for other ranks has no pages to put or get")
        self._fabric._registration.check()
        return self._fabric

    def _to_fill(self, pages: Pages, tokens: int, cached: int) -> Location:
        return self._pages_of()._names.to_receive(pages, tokens, cached)


def listing(stores: str, block_tokens: int | None, look_up_timeout: float) -> tuple[str, int | None, float]:
    if not isinstance(stores, str):
        raise ArgumentError(f"the stores are {stores!r}, but must be text, with commas between them")
    return stores, None if block_tokens is None else count("block_tokens", block_tokens), look_up_timeout


def as_bytes(name: bytes | str) -> bytes:
    if not isinstance(name, bytes | str):
        raise ArgumentError(f"{name!r} must be bytes or text")
    return name.encode(errors="surrogatepass") if isinstance(name, str) else name


def checked(keys: Keys) -> Keys:
    if not isinstance(keys, Keys):
        raise ArgumentError(f"the keys are a {type(keys).__name__}; make them with `keys` or `keys_of_tokens`")
    return keys


def loaded_of(figures: tuple[int, int, str | None]) -> Loaded:
    return Loaded(*figures)
