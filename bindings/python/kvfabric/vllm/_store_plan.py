"""The store in vLLM's scheduler: what each request loads from it, and what it saves."""

import itertools
import secrets
import time
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from .._pending import Pending
from .._store import Found, Store
from . import _store_setup, _versions
from ._groups import Group, left_to_decode
from ._loads import place
from ._messages import News, Orders, Rank, StoreCall, Tally
from ._prefill_rate import PrefillRate
from ._settings import Settings
from ._store_blocks import StoreBlocks

logger = init_logger("vllm.kvfabric")
# A store nearby answers within this. After it, the request lets a step go by.
SECONDS_TO_ANSWER = 0.003
# Only a load measures a store. So one that was slower than computing is tried again this often.
TRY_AGAIN_EVERY = 10.0
# A save holds its blocks. Once a request lacks blocks, those that have had this long are given up.
SECONDS_TO_SAVE = 0.2


@dataclass
class Visit:
    """A request's dealings with the store."""

    request: Any
    look_up: Pending[Found] | None
    """Until it has been answered, or is no longer needed."""
    asked_at: float
    found: Found | None = None
    cached: int = 0
    """The tokens that vLLM had when it last asked."""
    wants_load: bool = False
    load_ticket: int | None = None
    saved_blocks: int = 0
    """The stores have those before this one, or are being sent them."""
    saves_prompt: bool = True
    is_running: bool = False
    """Whether its computed tokens lie in its blocks. They do not while it waits for a load."""


@dataclass
class Save:
    held: list[Any]
    began: float


class StorePlan:
    def __init__(self, config: Any, groups: list[Group], manager: Any, settings: Settings) -> None:
        self.blocks = StoreBlocks(config, groups, manager)
        self.manager = manager
        self.settings = settings
        self.left_to_decode = max(1, left_to_decode(config, groups))
        self.rate = PrefillRate(config)
        self.client: Store | None = None
        self.group_names: dict[int, set[str]] = {}
        self.salt = _store_setup.salt(config)
        self.visits: dict[str, Visit] = {}
        self.prompts_to_save: dict[str, Visit] = {}
        self.tickets = itertools.count()
        self.tally = Tally(config.parallel_config.world_size)
        self.loads: set[int] = set()
        self.saves: dict[int, Save] = {}
        self.orders = Orders()
        self.tried_at = 0.0
        self.lacks_blocks = False
        self.seconds_per_token = 0.0

    def connect(self, ranks: list[Rank]) -> None:
        self.close()
        clients = [rank.store for rank in ranks if rank.store]
        for group in self.blocks.groups:
            self.group_names[group.index] = {it.groups[group.index] for it in clients if group.index in it.groups}
        self.client = Store.for_ranks(
            [client.rank for client in clients],
            self.settings.store,
            model=clients[0].model,
            block_tokens=self.blocks.tokens,
            **self.settings.network,
        )

    def close(self) -> None:
        for visit in self.visits.values():
            visit.look_up = None
        if self.client:
            self.client.close()
            self.client = None

    def forget(self) -> None:
        """Other servers may still need what the stores have, so this one turns to keys that nobody has used."""
        self.salt = secrets.token_hex(16)
        for visit in self.visits.values():
            visit.look_up = visit.found = None
        self.visits.clear()
        self.prompts_to_save.clear()
        logger.warning("As its caches were reset, this server shares no stored blocks with others until it restarts")

    def describe(self) -> dict[str, float] | None:
        """For a router."""
        capacity = sum(store.capacity_nbytes for store in self.client.stores()) if self.client else 0
        return {"bytes": capacity, "per_token": self.seconds_per_token} if capacity else None

    def add(self, request: Any, is_handed_off: bool) -> None:
        """The prefill server that hands a prompt off also saves it."""
        visit = self.visits[request.request_id] = Visit(request, None, time.monotonic(), saves_prompt=not is_handed_off)
        names = self.blocks.names(request, request.num_prompt_tokens - self.left_to_decode)
        if self.client and names and not is_handed_off and not _versions.loads_nothing(request):
            visit.look_up = self.client.look_up(self.client.keys(names, salt=self.salt))

    def wanted(self, request: Any, cached: int) -> int | None:
        """None asks vLLM to come back later."""
        visit = self.visits.get(request.request_id)
        if visit is None:
            return 0
        visit.cached = cached
        visit.wants_load = False
        if visit.look_up:
            try:
                visit.found = visit.look_up.wait(max(0.0, visit.asked_at + SECONDS_TO_ANSWER - time.monotonic()))
            except TimeoutError:
                return None if cached + self.blocks.tokens < request.num_prompt_tokens else 0
            visit.look_up = None
        # Unless `start` follows, vLLM had no blocks for it.
        self.lacks_blocks = True
        tokens = self.worth_loading(visit, visit.found) if visit.found else 0
        visit.wants_load = tokens > 0
        return tokens

    def worth_loading(self, visit: Visit, found: Found) -> int:
        first = visit.cached // self.blocks.tokens
        held = {index: found_by_all(found, names) for index, names in self.group_names.items()}
        visit.saved_blocks = self.blocks.unbroken(held)
        end = self.blocks.longest_hit(held, first)
        tokens = end * self.blocks.tokens - visit.cached
        if tokens <= 0:
            return 0
        seconds = found.load_seconds(first, end)
        self.seconds_per_token = seconds / tokens
        is_faster = seconds < self.rate.seconds(tokens)
        return tokens if is_faster or time.monotonic() - self.tried_at > TRY_AGAIN_EVERY else 0

    def is_loading(self, request: Any) -> bool:
        visit = self.visits.get(request.request_id)
        return visit is not None and visit.wants_load

    def start(self, request: Any, blocks: Any, tokens: int, first: int | None = None) -> None:
        """vLLM has given the request its blocks. It says so again when a load has ended."""
        self.lacks_blocks = False
        visit = self.visits.get(request.request_id)
        if visit is None:
            return
        if visit.wants_load and visit.found and tokens:
            start = visit.cached if first is None else first
            load = self.call(request, start + tokens)
            load.seconds = self.rate.seconds(tokens)
            for group in self.blocks.groups:
                manager = self.manager.coordinator.single_type_managers[group.index]
                load.groups[group.index] = place(group, manager, blocks.blocks[group.index], start, start + tokens)
            visit.load_ticket = load.ticket
            self.loads.add(load.ticket)
            self.orders.store_loads.append(load)
            self.tried_at = time.monotonic()
        visit.look_up = visit.found = None

    def finish(self, request: Any) -> None:
        self.rate.finish(request)
        self.prompts_to_save.pop(request.request_id, None)
        if visit := self.visits.pop(request.request_id, None):
            if visit.load_ticket in self.loads:
                self.orders.store_cancelled.append(visit.load_ticket)
            self.save(visit, min(request.num_computed_tokens, request.num_tokens - 1))

    def plan(self, step: Any, orders: Orders) -> None:
        self.rate.look(step, self.visits)
        for request_id in step.preempted_req_ids or ():
            if visit := self.visits.get(request_id):
                visit.is_running = False
        for request_id, visit in list(self.prompts_to_save.items()):
            if visit.request.num_output_tokens:
                self.save(self.prompts_to_save.pop(request_id), visit.request.num_prompt_tokens)
        for request_id in step.num_scheduled_tokens:
            if (visit := self.visits.get(request_id)) and not visit.is_running:
                visit.is_running = True
                if visit.saves_prompt:
                    self.prompts_to_save[request_id] = visit
        if self.lacks_blocks:
            self.orders.store_cancelled += [ticket for ticket, save in self.saves.items() if is_overdue(save)]
            self.lacks_blocks = False
        orders.store_loads = self.orders.store_loads
        orders.store_saves = self.orders.store_saves
        orders.store_cancelled = self.orders.store_cancelled
        self.orders = Orders()

    def save(self, visit: Visit, computed: int) -> None:
        request = visit.request
        end = min(computed, request.num_computed_tokens) - self.blocks.unsettled_tokens
        if not visit.is_running or not self.describe():
            return
        save = self.call(request, end)
        groups, held = self.blocks.to_save(request, visit.saved_blocks, len(save.names))
        if held:
            save.groups = groups
            self.manager.block_pool.touch(held)
            self.saves[save.ticket] = Save(held, time.monotonic())
            self.orders.store_saves.append(save)
            visit.saved_blocks = len(save.names)

    def call(self, request: Any, tokens: int) -> StoreCall:
        return StoreCall(next(self.tickets), request.request_id, self.blocks.names(request, tokens), self.salt)

    def frees_blocks_soon(self) -> bool:
        """vLLM asks when a running request lacks blocks, and preempts nobody if so."""
        self.lacks_blocks = True
        return bool(self.saves)

    def is_busy(self) -> bool:
        return bool(self.saves or self.loads)

    def hear(self, news: News) -> None:
        for ticket in self.tally.add(news.store_ended):
            self.loads.discard(ticket)
            if save := self.saves.pop(ticket, None):
                self.manager.block_pool.free_blocks(reversed(save.held))


def found_by_all(found: Found, names: set[str]) -> list[bool]:
    """Pipeline stages may know one group by different names."""
    return list(map(all, zip(*map(found.has, names), strict=True)))


def is_overdue(save: Save) -> bool:
    return time.monotonic() - save.began > SECONDS_TO_SAVE
