"""The prefill side in vLLM's scheduler: which blocks are on offer, and when they may be reused.

An offer holds its blocks by vLLM's own reference counts until every rank has let go of them. So neither an abort, nor a
preemption, nor a sliding window that moves on can give a block to another request while it is being read.
"""

import itertools
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.logger import init_logger

from . import _params, _siblings, _versions
from ._data_parallel import rank_in
from ._groups import Group, left_to_decode
from ._messages import Blocks, Chunk, News, Note, Orders, Tally, Withdrawal

logger = init_logger("vllm.kvfabric")
# A receiver caches only whole blocks of its own size, so it asks for up to this much more than the window.
LARGEST_BLOCK = 256
NULL_BLOCK = 0
FAMILIES_REMEMBERED = 16_384
# vLLM preempts nobody while blocks are about to be freed. An offer that has waited this long may wait out its lease.
SECONDS_TO_BE_TAKEN = 1.0


@dataclass
class Family:
    """A client's request. The client gets one id, and each of its prompts is offered once under that."""

    id: str
    named: bool
    """Whether a router chose the id, so that the receiver is waiting already."""
    members: set[_siblings.Sibling] = field(default_factory=set)
    parents: dict[int, str] = field(default_factory=dict)
    tickets: set[int] = field(default_factory=set)


@dataclass
class Prefill:
    request: Any
    family: Family
    prompt: int
    offers: bool
    """False if another choice offers this prompt, or if its receiver has given up."""
    began: float
    ticket: int | None = None
    """Of its present offer."""
    end: int = 0
    groups: dict[int, Blocks] = field(default_factory=dict)
    is_withheld: bool = False
    """Another connector may load its prefix during a step, and may fail. So nothing leaves until it has ended well."""

    @property
    def id(self) -> str:
        return _params.handoff_id(self.family.id, self.prompt)


@dataclass
class Offer:
    id: str
    family: Family
    prompt: int
    blocks: list[Any] = field(default_factory=list)


class Offers:
    def __init__(self, config: Any, cache: Any, groups: list[Group], manager: Any) -> None:
        self.config = config
        self.cache = cache
        self.groups = groups
        self.manager = manager
        self.left_to_decode = left_to_decode(config, groups)
        # Data-parallel engines each get some of a request's prompts, and the client hears of only one engine.
        self.offers_every_prompt = rank_in(config.kv_transfer_config.engine_id) is None
        self.families: OrderedDict[str, Family] = OrderedDict()
        self.prefills: dict[str, Prefill] = {}
        self.held: dict[int, Offer] = {}
        self.tickets = itertools.count()
        self.tally = Tally(config.parallel_config.world_size)
        self.withdrawn: list[Withdrawal] = []
        self.computed: list[Chunk] = []
        # Those that will end with no further step of their request, and since when.
        self.closed: dict[int, float] = {}

    def add(self, request: Any) -> None:
        entry = _params.to_offer(request)
        if entry is None or not request.prompt_token_ids:
            return
        sibling = _siblings.of(request)
        named = entry.get("id")
        if named is not None and not _params.is_text(named):
            logger.warning("Not offering %s, as its id is not text of up to 256 ASCII characters", request.request_id)
            return
        family = self.family_of(sibling, named)
        is_expected = self.offers_every_prompt and (entry.get("siblings") is True or not family.named)
        offers = sibling.prompt not in family.parents and (sibling.prompt == 0 or is_expected)
        family.parents[sibling.prompt] = sibling.parent
        family.members.add(sibling)
        self.prefills[request.request_id] = Prefill(request, family, sibling.prompt, offers, time.monotonic())
        if 0 < self.left_to_decode < request.num_prompt_tokens and not _versions.loads_nothing(request):
            self.shorten(request)

    def family_of(self, sibling: _siblings.Sibling, named: str | None) -> Family:
        """Clients choose request ids, so a retry may come under the same one. That is a new family."""
        family = self.families.get(sibling.family)
        if family and (family.id == named if named else not family.named):
            is_retry = sibling in family.members or family.parents.get(sibling.prompt, sibling.parent) != sibling.parent
            if not is_retry:
                return family
        family = self.families[sibling.family] = Family(named or uuid.uuid4().hex, named is not None)
        self.families.move_to_end(sibling.family)
        if len(self.families) > FAMILIES_REMEMBERED:
            self.families.popitem(last=False)
        return family

    def shorten(self, request: Any) -> None:
        """Drops the tokens that are left to decode, and generates none that would move a state on."""
        request.num_prompt_tokens -= self.left_to_decode
        request.prompt_token_ids = request.prompt_token_ids[: request.num_prompt_tokens]
        del request._all_token_ids[request.num_prompt_tokens :]
        request.max_tokens = 1
        _versions.drop_stale_hashes(request, self.config, self.cache)

    def plan(self, step: Any, orders: Orders) -> None:
        for request_id in step.preempted_req_ids or ():
            prefill = self.prefills.get(request_id)
            if prefill and (prefill.is_withheld or prefill.end < prefill.request.num_prompt_tokens):
                self.withdraw(prefill, "its request was preempted")
                # A receiver that was waiting has now computed the prompt itself.
                prefill.offers &= not prefill.family.named
                prefill.ticket = None
                prefill.end = 0
        for request_id, tokens in step.num_scheduled_tokens.items():
            if prefill := self.prefills.get(request_id):
                prefill.is_withheld |= prefill.end == 0 and step.has_sync_kv_loads
                self.advance(prefill, tokens, orders)
        orders.withdrawn = self.withdrawn
        orders.computed = self.computed
        self.withdrawn = []
        self.computed = []

    def advance(self, prefill: Prefill, scheduled: int, orders: Orders) -> None:
        request = prefill.request
        start = prefill.end
        prefill.end = max(start, min(request.num_computed_tokens + scheduled, request.num_prompt_tokens))
        if prefill.end == start or not prefill.offers:
            return
        ticket = self.open(prefill, orders) if prefill.ticket is None else prefill.ticket
        if ticket not in self.held:
            return
        all_blocks = self.manager.get_blocks(request.request_id).blocks
        for group in self.groups:
            added = self.lengthen(prefill, group, all_blocks[group.index])
            self.manager.block_pool.touch(added)
            self.held[ticket].blocks += added
        if not prefill.is_withheld:
            orders.chunks.append(self.chunk(prefill, ticket, start))

    def chunk(self, prefill: Prefill, ticket: int, start: int) -> Chunk:
        note = None
        if prefill.end == prefill.request.num_prompt_tokens:
            note = Note(_params.digest(prefill.request, prefill.end))
            self.closed[ticket] = time.monotonic()
        begun = {index: blocks for index, blocks in prefill.groups.items() if blocks.start < blocks.end}
        groups = {index: replace(blocks, ids=list(blocks.ids)) for index, blocks in begun.items()}
        return Chunk(ticket, start, prefill.end, groups, note)

    def open(self, prefill: Prefill, orders: Orders) -> int:
        prefill.ticket = next(self.tickets)
        prefill.began = time.monotonic()
        prefill.groups = {group.index: Blocks(start=self.first_wanted(prefill, group)) for group in self.groups}
        prefill.family.tickets.add(prefill.ticket)
        self.held[prefill.ticket] = Offer(prefill.id, prefill.family, prefill.prompt)
        orders.opened[prefill.ticket] = prefill.id
        return prefill.ticket

    def first_wanted(self, prefill: Prefill, group: Group) -> int:
        """No receiver asks for the positions before this one, which its window will have left."""
        if group.is_slot:
            return 0
        manager = self.manager.coordinator.single_type_managers[group.index]
        tokens = prefill.request.num_prompt_tokens
        start = max(
            0, manager.get_num_skipped_tokens(tokens - 1) - LARGEST_BLOCK, _versions.first_kept(manager, tokens)
        )
        return int(start - start % group.span)

    def lengthen(self, prefill: Prefill, group: Group, blocks: Any) -> list[Any]:
        """Extends one group's table to the prefill's end, and gives the blocks that are new in it."""
        table = prefill.groups[group.index]
        added = []
        if not group.is_slot:
            for block in blocks[len(table.ids) : -(-prefill.end // group.span)]:
                if block.is_null:
                    # After a prefix hit, a window has no blocks before its own start.
                    table.start = max(table.start, (len(table.ids) + 1) * group.span)
                if len(table.ids) * group.span < table.start:
                    table.ids.append(NULL_BLOCK)
                else:
                    table.ids.append(block.block_id)
                    added.append(block)
            table.end = prefill.end
        elif prefill.end == prefill.request.num_prompt_tokens:
            added.append(group.slot(blocks, prefill.end))
            table.ids = [added[0].block_id]
            table.end = prefill.end
        table.needed_from = table.start
        return added

    def finish(self, request: Any, well: bool) -> Prefill | None:
        """Gives the request's prefill if all of it has been computed."""
        prefill = self.prefills.pop(request.request_id, None)
        if prefill and well and prefill.end == request.num_prompt_tokens:
            if prefill.is_withheld and prefill.ticket in self.held:
                self.computed.append(self.chunk(prefill, prefill.ticket, 0))
            return prefill
        if prefill:
            self.withdraw(prefill, "its request was aborted")
        return None

    def withdraw(self, prefill: Prefill, reason: str) -> None:
        if prefill.ticket is not None:
            self.end(prefill.ticket, reason)
        elif prefill.offers and prefill.family.named:
            self.withdrawn.append(Withdrawal(None, prefill.id, reason))

    def end(self, ticket: int, reason: str) -> None:
        if offer := self.held.get(ticket):
            self.closed[ticket] = time.monotonic()
            self.withdrawn.append(Withdrawal(ticket, offer.id, reason))

    def frees_blocks_soon(self) -> bool:
        return any(time.monotonic() - since < SECONDS_TO_BE_TAKEN for since in self.closed.values())

    def hear(self, news: News) -> None:
        for ticket in news.offers_declined:
            # A decode server that refuses a client's request tells only its first prompt.
            if (offer := self.held.get(ticket)) and offer.prompt == 0:
                for other in offer.family.tickets - {ticket}:
                    self.end(other, "the first prompt of its request was declined")
        for ticket in self.tally.add(news.offers_ended):
            offer = self.held.pop(ticket)
            offer.family.tickets.discard(ticket)
            self.closed.pop(ticket, None)
            self.manager.block_pool.free_blocks(reversed(offer.blocks))
