"""The store in a vLLM worker: it runs the loads and the saves that the scheduler orders."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.logger import init_logger

from .._completions import Completions
from .._pending import Pending
from .._store import Loaded, Store
from ..errors import ArgumentError, Error, MissError
from ._caches import Cache
from ._messages import News, Orders, StoreCall, StoreRank
from ._receiver import Ended
from ._settings import Settings
from ._stats import Stats

logger = init_logger("vllm.kvfabric")
# Its label in the metrics.
LANE = "store"
# An engine with nothing else to do steps this seldom, unless a call ends. No hook tells of a request meanwhile.
IDLE_WAIT = 0.002


@dataclass
class Due:
    """A save whose blocks the GPU may still be writing."""

    save: StoreCall
    written: Any
    """A CUDA event, or None on the host."""


class StoreWorker:
    def __init__(self, caches: list[Cache], block_tokens: int, settings: Settings, stats: Stats, groups: int) -> None:
        if len(caches) > 1:
            raise ArgumentError("the connector's store cannot serve a cache that is partly in host memory (HiSparse)")
        self.cache = caches[0]
        self.client = Store(self.cache.fabric, settings.store, block_tokens=block_tokens)
        self.timeout = settings.load_timeout
        self.stats = stats
        # vLLM can keep the start of a load only where it has one group, and that keeps every token.
        self.keeps_part = groups == 1 and self.cache.pagings[0].group.keeps_every_token
        self.ordered: list[StoreCall] = []
        self.due: dict[int, Due] = {}
        self.saves: dict[int, Pending[int]] = {}
        self.loads: dict[int, tuple[StoreCall, Pending[Loaded]]] = {}
        self.completions = Completions()
        self.news = News()
        self.ended: list[Ended] = []

    def describe(self) -> StoreRank:
        names = {paging.group.index: paging.name for paging in self.cache.pagings}
        return StoreRank(self.client.rank, self.cache.model, names)

    def begin(self, orders: Orders) -> None:
        # A save waits for the step after its own, by which all that wrote its blocks has been queued.
        self.due |= {save.ticket: Due(save, self.mark()) for save in self.ordered}
        self.ordered = list(orders.store_saves)
        for load in orders.store_loads:
            self.start_load(load)
        for ticket in orders.store_cancelled:
            self.cancel(ticket)
        self.advance()
        if orders.idle and self.is_busy() and not self.news.store_ended:
            self.completions.next(IDLE_WAIT)

    def is_busy(self) -> bool:
        return bool(self.saves or self.loads)

    def mark(self) -> Any:
        return torch.cuda.current_stream().record_event() if self.cache.own_stream else None

    def start_load(self, load: StoreCall) -> None:
        try:
            keys = self.client.keys(load.names, salt=load.salt)
            pending = self.client.load(keys, self.cache.tables(load.groups), 0, load.seconds)
        except Error as error:
            self.fail(load, error)
            return
        self.loads[load.ticket] = load, pending
        self.completions.add(pending)

    def cancel(self, ticket: int) -> None:
        if ticket in self.loads:
            self.loads[ticket][1].cancel("its request was aborted")
        elif ticket in self.saves:
            self.saves[ticket].cancel("a request needed its blocks")
        elif self.due.pop(ticket, None):
            self.news.store_ended[ticket] += 1

    def collect(self) -> tuple[News, list[Ended]]:
        self.advance()
        news = self.news
        ended = self.ended
        self.news = News()
        self.ended = []
        return news, ended

    def abandon(self) -> None:
        """The fabric has been closed, which has ended every call that had begun."""
        self.news.store_ended.update([*self.due, *(save.ticket for save in self.ordered)])
        self.due = {}
        self.ordered = []

    def advance(self) -> None:
        # Every call is looked at, so only what ends from now on need end a wait.
        while self.completions.next(0):
            pass
        for ticket in [ticket for ticket, (_, pending) in self.loads.items() if pending.done()]:
            self.land(*self.loads.pop(ticket))
        for ticket in [ticket for ticket, due in self.due.items() if due.written is None or due.written.query()]:
            self.start_save(self.due.pop(ticket).save)
        for ticket in [ticket for ticket, pending in self.saves.items() if pending.done()]:
            try:
                self.stats.count("sent_bytes", LANE, value=self.saves.pop(ticket).wait())
            except Error as error:
                self.stats.failed("sends", LANE, error)
            self.news.store_ended[ticket] += 1

    def start_save(self, save: StoreCall) -> None:
        try:
            self.cache.unpack_all(save.groups)
            keys = self.client.keys(save.names, salt=save.salt)
            self.saves[save.ticket] = self.client.put(keys, self.cache.tables(save.groups), 0, timeout=self.timeout)
            self.completions.add(self.saves[save.ticket])
        except Error as error:
            logger.warning("The KV of %s could not be saved: %s", save.request, error)
            self.stats.failed("sends", LANE, error)
            self.news.store_ended[save.ticket] += 1

    def land(self, load: StoreCall, pending: Pending[Loaded]) -> None:
        try:
            loaded = pending.wait()
        except Error as error:
            self.fail(load, error)
            return
        self.stats.count("loaded_bytes", LANE, value=loaded.nbytes)
        tokens = loaded.blocks * self.client.block_tokens
        missing: list[int] = []
        if tokens < max(blocks.end for blocks in load.groups.values()):
            miss = MissError(loaded.stopped or "its end is not that of a block")
            if not self.keeps_part or not loaded.nbytes:
                self.fail(load, miss)
                return
            self.stats.failed("loads", LANE, miss)
            [(index, blocks)] = load.groups.items()
            whole = tokens // self.cache.pagings[0].group.span
            missing = blocks.ids[whole:]
            load.groups[index] = replace(blocks, ids=blocks.ids[:whole], end=tokens)
        for paging in self.cache.pagings:
            if paging.group.index in load.groups:
                self.cache.pack(paging, load.groups[paging.group.index])
        self.news.store_ended[load.ticket] += 1
        self.ended.append(Ended(load.request, whole=True, missing_blocks=missing))

    def fail(self, load: StoreCall, error: Error) -> None:
        logger.info("%s is computed, as the store did not give its KV: %s", load.request, error)
        self.stats.failed("loads", LANE, error)
        self.news.store_ended[load.ticket] += 1
        self.ended.append(Ended(load.request, whole=False))
