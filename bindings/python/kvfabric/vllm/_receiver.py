"""The decode side in a vLLM worker. Each step looks at how the loads stand, and only an idle engine waits for them."""

import contextlib
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm.logger import init_logger

from .._completions import Completions
from .._peer import Peer
from .._pending import Pending, Report
from ..errors import AbortedError, Error, MismatchError
from ._bootstrap import FRESH_SECONDS, KEPT_SECONDS, Lookups
from ._caches import Cache
from ._messages import Load, News, Note, Orders, Source
from ._settings import Settings
from ._stats import Stats

logger = init_logger("vllm.kvfabric")
# An idle step of vLLM's takes about a millisecond, and no hook tells of a request that comes during a wait between two.
# So a wait is this share of the time that the engine has been idle, up to a limit.
WAIT_SHARE = 0.1
LONGEST_WAIT = 0.025


@dataclass
class Loading:
    """Each list has an entry for each cache."""

    load: Load
    addresses: Future[tuple[str, ...]]
    meetings: list[Pending[list[Peer]]] = field(default_factory=list)
    receives: list[Pending[Report]] = field(default_factory=list)
    declined: bool = False
    lane: str = "none"


@dataclass
class Ended:
    """A load whose blocks this rank no longer writes."""

    request: str
    whole: bool
    missing_blocks: list[int] = field(default_factory=list)
    """Of a load from a store that stopped early. vLLM keeps those before them."""


class Receiver:
    def __init__(self, caches: list[Cache], settings: Settings, stats: Stats, zeroes_blocks: bool) -> None:
        self.caches = caches
        self.settings = settings
        self.stats = stats
        self.zeroes_blocks = zeroes_blocks
        self.loadings: dict[int, Loading] = {}
        self.news = News()
        self.ended: list[Ended] = []
        self.completions = Completions()
        self.lookups = Lookups()
        self.idle_since = time.monotonic()

    def begin(self, orders: Orders, may_wait: bool = True) -> None:
        for load in orders.loads:
            self.loadings[load.ticket] = Loading(load, self.lookups.find(load.source, FRESH_SECONDS))
        for ticket in orders.declined:
            if loading := self.loadings.get(ticket):
                loading.declined = True
        for source in orders.renewed:
            self.renew(source)
        if orders.loads or not orders.idle:
            self.idle_since = time.monotonic()
        elif self.loadings and may_wait:
            self.wait()

    def renew(self, source: Source) -> None:
        """If the sender cannot be reached, the load will say so."""
        addresses = self.lookups.find(source, KEPT_SECONDS)
        for cache in self.caches if addresses.done() else ():
            with contextlib.suppress(Error):
                meeting = cache.peers.meet(addresses.result())
                for peer in meeting.wait() if meeting.done() else ():
                    peer.renew(source.id)

    def wait(self) -> None:
        """vLLM steps in a loop while a load is under way. This slows the loop, and returns as soon as one moves on."""
        self.advance_all()
        if not self.news.loads_ended:
            self.completions.next(min(WAIT_SHARE * (time.monotonic() - self.idle_since), LONGEST_WAIT))

    def collect(self) -> tuple[News, list[Ended]]:
        self.advance_all()
        news, ended = self.news, self.ended
        self.news = News()
        self.ended = []
        return news, ended

    def advance_all(self) -> None:
        # Every load is looked at, so only what ends from now on need end a wait.
        while self.completions.next(0):
            pass
        for ticket, loading in list(self.loadings.items()):
            request = loading.load.request
            whole = True
            try:
                if not self.advance(loading):
                    continue
            except Error as error:
                whole = False
                self.give_up(loading, str(error))
                if request and not loading.declined:
                    logger.warning("The KV of %s could not be loaded: %s", request, error)
                    self.stats.failed("loads", loading.lane, error)
            del self.loadings[ticket]
            self.news.loads_ended[ticket] += 1
            if request:
                self.ended.append(Ended(request, whole))

    def advance(self, loading: Loading) -> bool:
        """Returns whether it has ended well."""
        load = loading.load
        if not loading.addresses.done():
            return False
        for cache in self.caches[len(loading.meetings) :]:
            loading.meetings.append(cache.peers.meet(loading.addresses.result()))
            self.completions.add(loading.meetings[-1])
        if not all(meeting.done() for meeting in loading.meetings):
            return False
        if loading.declined:
            raise AbortedError("its request was aborted")
        for index in range(len(loading.receives), len(self.caches)):
            loading.receives.append(self.receive(loading, self.caches[index], loading.meetings[index].wait()))
        reports = [receive.wait() for receive in loading.receives if receive.done()]
        if len(reports) < len(self.caches):
            return False
        if load.request:
            self.land(load, reports)
        return True

    def receive(self, loading: Loading, cache: Cache, peers: list[Peer]) -> Pending[Report]:
        load = loading.load
        loading.lane = peers[0].lane
        tables = cache.tables(load.groups)
        receive = cache.fabric.receive(peers, load.source.id, tables, 0, timeout=self.settings.load_timeout)
        self.completions.add(receive)
        cache.zero_tails(load.groups, self.zeroes_blocks)
        return receive

    def land(self, load: Load, reports: list[Report]) -> None:
        for cache, report in zip(self.caches, reports, strict=True):
            note = Note.decode(report.note)
            if note.prompt != load.prompt:
                raise MismatchError("the prefill server computed another prompt")
            for paging in cache.pagings:
                blocks = load.groups[paging.group.index]
                start = report.groups[paging.name].start
                if note.start > blocks.start:
                    raise MismatchError(f"the prefill server's window starts at {note.start}, after {blocks.start}")
                if start > blocks.start:
                    cache.zero(paging, blocks.ids, range(blocks.start, start))
                    self.news.loads_short.add(load.ticket)
                cache.pack(paging, blocks)
        self.stats.loaded(reports)

    def give_up(self, loading: Loading, reason: str) -> None:
        """Sees to it that every sender which can be reached lets its blocks go."""
        for receive in loading.receives:
            receive.cancel(reason)
        for meeting in loading.meetings[len(loading.receives) :]:
            with contextlib.suppress(Error):
                for peer in meeting.wait() if meeting.done() else ():
                    peer.decline(loading.load.source.id, reason)
