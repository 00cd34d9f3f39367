"""What the connector's halves in vLLM's scheduler and in its workers tell each other, once a step."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Control:
    """An engine's control port."""

    address: str
    inner_address: str
    """Where the engine's own scheduler reaches it."""
    token: str = field(repr=False)


@dataclass
class StoreRank:
    """What the scheduler needs to look blocks up for a rank."""

    rank: int
    model: str
    groups: dict[int, str]
    """The fabric's name for each of vLLM's groups."""


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    addresses: list[str | None]
    """For each of vLLM's cache groups, or None where this rank has no layer of it."""
    token_bytes: int
    scratch: dict[str, int]
    """For each of its addresses, where in its memory a probe may write."""
    control: Control | None = None
    store: StoreRank | None = None


@dataclass
class Note:
    """What a receiver checks before it trusts a hand-off."""

    prompt: bytes
    """A digest of all that the KV depends on."""
    start: int = 0
    """The first position that holds KV. Only a sender that speaks protocol 1.0 sends any before it."""

    def encode(self) -> bytes:
        return self.start.to_bytes(4, "little") + self.prompt

    @classmethod
    def decode(cls, note: bytes) -> "Note":
        return cls(note[4:20], int.from_bytes(note[:4], "little"))


@dataclass
class Blocks:
    """Where a request lies in one group, and which of its positions move."""

    ids: list[int] = field(default_factory=list)
    """From position 0, or the one slot."""
    start: int = 0
    end: int = 0
    needed_from: int = 0
    """A receiver can do without the positions before this one, which lie outside its window."""


@dataclass
class Chunk:
    """The positions of an offer that are final after this step."""

    ticket: int
    """The scheduler's number for the offer. An id may come again, and a ticket never does."""
    start: int
    end: int
    groups: dict[int, Blocks]
    note: Note | None
    """With the last chunk."""


@dataclass
class Withdrawal:
    ticket: int | None
    """None if the offer was never made."""
    id: str
    reason: str


@dataclass(frozen=True)
class Bootstrap:
    """The control port that knows where a prefill engine's ranks are."""

    host: str
    port: int
    engine_id: str


@dataclass
class Source:
    """Where a request's KV is on offer."""

    id: str
    addresses: tuple[str, ...]
    tokens: int
    bootstrap: Bootstrap | None = None
    """In place of the addresses."""


@dataclass
class Load:
    ticket: int
    source: Source
    request: str | None
    """None if vLLM does not wait for it."""
    prompt: bytes = b""
    groups: dict[int, Blocks] = field(default_factory=dict)


@dataclass
class StoreCall:
    """A load from the stores, or a save."""

    ticket: int
    request: str
    names: list[bytes]
    salt: str
    groups: dict[int, Blocks] = field(default_factory=dict)
    seconds: float = 0.0
    """How long a load's tokens would take to compute."""


@dataclass
class Orders(KVConnectorMetadata):
    opened: dict[int, str] = field(default_factory=dict)
    """From each new offer's ticket to its id."""
    chunks: list[Chunk] = field(default_factory=list)
    computed: list[Chunk] = field(default_factory=list)
    """Chunks that earlier steps wrote."""
    withdrawn: list[Withdrawal] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    declined: list[int] = field(default_factory=list)
    """Loads, of this step or an earlier one."""
    renewed: list[Source] = field(default_factory=list)
    store_loads: list[StoreCall] = field(default_factory=list)
    store_saves: list[StoreCall] = field(default_factory=list)
    store_cancelled: list[int] = field(default_factory=list)
    idle: bool = False
    """Whether the engine has nothing to do but wait for loads."""


@dataclass
class Link:
    lane: str
    wait: float
    """The seconds that even an empty hand-off would take now."""
    per_token: float


@dataclass
class News(KVConnectorWorkerMetadata):
    offers_ended: Counter[int] = field(default_factory=Counter)
    offers_declined: set[int] = field(default_factory=set)
    loads_ended: Counter[int] = field(default_factory=Counter)
    loads_short: set[int] = field(default_factory=set)
    """Those whose windows came without the part of their first block that lies outside the window."""
    store_ended: Counter[int] = field(default_factory=Counter)
    links: dict[str, dict[str, Link]] = field(default_factory=dict)
    """From each of this worker's addresses to all its peers."""

    def aggregate(self, other: "News") -> "News":
        return News(
            offers_ended=self.offers_ended + other.offers_ended,
            offers_declined=self.offers_declined | other.offers_declined,
            loads_ended=self.loads_ended + other.loads_ended,
            loads_short=self.loads_short | other.loads_short,
            store_ended=self.store_ended + other.store_ended,
            links=self.links | other.links,
        )


class Tally:
    """Counts the ranks that have ended each hand-off."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.ended: Counter[int] = Counter()

    def add(self, ended: Counter[int]) -> list[int]:
        """Gives the tickets that every rank has now ended."""
        self.ended.update(ended)
        complete = [ticket for ticket in ended if self.ended[ticket] == self.ranks]
        for ticket in complete:
            del self.ended[ticket]
        return complete
