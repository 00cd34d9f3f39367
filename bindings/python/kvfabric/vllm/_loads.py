"""The decode side in vLLM's scheduler: which tokens to load, and into which blocks."""

import itertools
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from . import _params, _siblings
from ._groups import Group, left_to_decode
from ._messages import Blocks, Load, News, Orders, Source, Tally

logger = init_logger("vllm.kvfabric")
IDS_REMEMBERED = 16_384
RENEW_EVERY = 1.0


@dataclass
class Leader:
    """The one request that takes an offer. It is kept until the KV is in the prefix cache, or will not come."""

    source: Source
    cached: int = 0
    load: Load | None = None


class Loads:
    def __init__(self, config: Any, groups: list[Group], manager: Any) -> None:
        self.groups = groups
        self.managers = manager.coordinator.single_type_managers
        self.left_to_decode = left_to_decode(config, groups)
        self.caches_prefixes = config.cache_config.enable_prefix_caching
        self.leaders: dict[str, Leader] = {}
        # From each request that waits for another's load of the same prompt, to that other request.
        self.followers: dict[str, str] = {}
        # From an offer's id to the request that took it.
        self.seen: OrderedDict[str, str] = OrderedDict()
        self.under_way: dict[int, Load] = {}
        self.tickets = itertools.count()
        self.tally = Tally(config.parallel_config.world_size)
        self.orders = Orders()
        self.renewed_at = 0.0
        self.empty_steps = 0
        # So many steps may be under way at once.
        self.steps_in_flight = config.parallel_config.pipeline_parallel_size + 1
        # Data-parallel ranks that share experts step together, so one that waits holds up the others.
        self.may_wait = config.parallel_config.data_parallel_size == 1

    def add(self, request: Any) -> None:
        sibling = _siblings.of(request)
        try:
            source = _params.source(request, sibling.prompt)
        except ValueError as fault:
            logger.warning("Computing %s here, as its kv_transfer_params are unusable: %s", request.request_id, fault)
            return
        if source is None or not request.prompt_token_ids:
            return
        if source.id in self.seen:
            if self.caches_prefixes:
                self.followers[request.request_id] = self.seen[source.id]
        elif sibling.choice == 0:
            # A later choice that comes alone has its first on another data-parallel engine.
            self.leaders[request.request_id] = Leader(source)
            self.seen[source.id] = request.request_id
            if len(self.seen) > IDS_REMEMBERED:
                self.seen.popitem(last=False)

    def is_handed_off(self, request: Any) -> bool:
        return request.request_id in self.leaders or request.request_id in self.followers

    def wanted(self, request: Any, cached: int) -> int | None:
        """None asks vLLM to come back later."""
        leader = self.leaders.get(request.request_id)
        if leader is None:
            return None if self.followers.get(request.request_id) in self.leaders else 0
        if leader.load:
            return 0
        leader.cached = cached
        # The last token is always left to compute, for its logits.
        return max(0, min(leader.source.tokens, request.num_prompt_tokens - max(1, self.left_to_decode)) - cached)

    def start(self, request: Any, blocks: Any, tokens: int, first: int | None = None) -> None:
        """vLLM has given the request its blocks. It says so again when a load has ended."""
        self.followers.pop(request.request_id, None)
        leader = self.leaders.get(request.request_id)
        if leader is None:
            return
        if leader.load or tokens == 0:
            self.release(request, declined=False)
            return
        start = leader.cached if first is None else first
        load = leader.load = self.order(leader.source, request.request_id)
        load.prompt = _params.digest(
            request, min(leader.source.tokens, request.num_prompt_tokens - self.left_to_decode)
        )
        for group in self.groups:
            manager = self.managers[group.index]
            load.groups[group.index] = place(group, manager, blocks.blocks[group.index], start, start + tokens)

    def finish(self, request: Any) -> None:
        self.followers.pop(request.request_id, None)
        self.release(request, declined=True)

    def release(self, request: Any, declined: bool) -> None:
        """Sees to it that the sender lets its blocks go. A load of no tokens tells it that it is done."""
        if leader := self.leaders.pop(request.request_id, None):
            load = leader.load or self.order(leader.source, None)
            if declined and load.ticket in self.under_way:
                self.orders.declined.append(load.ticket)

    def order(self, source: Source, request_id: str | None) -> Load:
        load = Load(next(self.tickets), source, request_id)
        self.orders.loads.append(load)
        self.under_way[load.ticket] = load
        return load

    def plan(self, step: Any) -> Orders:
        orders = self.orders
        self.orders = Orders()
        if self.leaders and time.monotonic() - self.renewed_at >= RENEW_EVERY:
            self.renewed_at = time.monotonic()
            orders.renewed = [leader.source for leader in self.leaders.values() if not self.has_ended(leader)]
        self.empty_steps = 0 if step.total_num_scheduled_tokens else self.empty_steps + 1
        orders.idle = self.may_wait and self.empty_steps > self.steps_in_flight
        return orders

    def has_ended(self, leader: Leader) -> bool:
        return leader.load is not None and leader.load.ticket not in self.under_way

    def hear(self, news: News) -> None:
        for ticket in news.loads_short:
            self.keep_out_of_prefix_cache(self.under_way[ticket])
        for ticket in self.tally.add(news.loads_ended):
            del self.under_way[ticket]
            self.empty_steps = 0

    def keep_out_of_prefix_cache(self, load: Load) -> None:
        """A window's first block came in part. That serves this request, but a later hit could need the rest."""
        for group in self.groups:
            manager = self.managers[group.index]
            blocks = load.groups[group.index]
            if blocks.needed_from > blocks.start and manager.req_to_blocks.get(load.request):
                manager.num_cached_block[load.request] = -(-blocks.needed_from // group.span)


def place(group: Group, manager: Any, blocks: Any, start: int, end: int) -> Blocks:
    """Where a load of these positions lands among a group's blocks."""
    if group.is_slot:
        return Blocks([group.slot(blocks, end).block_id], 0, end)
    used = blocks[: -(-end // group.span)]
    dropped = max((index + 1 for index, block in enumerate(used) if block.is_null), default=0)
    start = min(max(start, dropped * group.span), end)
    needed_from = min(max(start, manager.get_num_skipped_tokens(end)), end)
    return Blocks([block.block_id for block in used], start, end, needed_from)
