"""How vLLM's blocks, in all its groups, make up the blocks of a store."""

import math
from typing import Any

from ._groups import Group
from ._messages import Blocks
from ._offers import NULL_BLOCK


def stored_groups(groups: list[Group]) -> list[Group]:
    """Those that a prefix hit needs. vLLM fills the others again after one."""
    return [group for group in groups if not group.replays and "CircularBuffer" not in group.kinds]


def block_tokens(groups: list[Group]) -> int:
    """The fewest that are whole blocks in every group."""
    return math.lcm(*(group.span for group in groups if "CircularBuffer" not in group.kinds))


class StoreBlocks:
    def __init__(self, config: Any, groups: list[Group], manager: Any) -> None:
        self.groups = stored_groups(groups)
        self.tokens = block_tokens(groups)
        self.manager = manager
        self.hash_tokens: int = manager.block_pool.hash_block_size
        # A draft model that reads ahead keeps guesses in the KV of the last tokens.
        self.unsettled_tokens = max(0, int(config.num_prefill_lookahead_tokens) - 1)

    def names(self, request: Any, tokens: int) -> list[bytes]:
        """vLLM's own hashes, which cover the earlier tokens, the images, the adapter and the cache salt."""
        each = self.tokens // self.hash_tokens
        return list(request.block_hashes[each - 1 : max(0, tokens) // self.tokens * each : each])

    def unbroken(self, held: dict[int, list[bool]]) -> int:
        """The leading blocks that the stores have in each group that keeps every token."""
        return min((run_from(held[group.index], 0) for group in self.groups if group.keeps_every_token), default=0)

    def longest_hit(self, held: dict[int, list[bool]], cached: int) -> int:
        """The last block at whose end a request can go on, if vLLM has the first `cached`. `held` is by group."""
        ends = [run_from(held[group.index], cached) for group in self.groups if group.keeps_every_token]
        others = [group for group in self.groups if not group.keeps_every_token]
        end = min(ends, default=min(map(len, held.values())))
        while end > cached:
            gap = max((self.last_gap(group, held[group.index], cached, end) for group in others), default=-1)
            if gap < 0:
                return end
            end = gap
        return cached

    def last_gap(self, group: Group, held: list[bool], cached: int, end: int) -> int:
        """The last block that a window or a state lacks for a hit up to `end`, or -1."""
        manager = self.manager.coordinator.single_type_managers[group.index]
        first = end - 1 if group.is_slot else manager.get_num_skipped_tokens(end * self.tokens) // self.tokens
        return next((block for block in reversed(range(max(first, cached), end)) if not held[block]), -1)

    def to_save(self, request: Any, saved: int, end: int) -> tuple[dict[int, Blocks], list[Any]]:
        """Where the request's first `end` blocks lie, past those that are `saved`, and vLLM's blocks for that."""
        tables = {}
        held = []
        for group in self.groups:
            if group.is_slot:
                table, blocks = self.last_state(request, group, end)
            else:
                table, blocks = self.last_pages(request, group, saved if group.keeps_every_token else 0, end)
            tables[group.index] = table
            held += blocks
        return tables, held

    def last_pages(self, request: Any, group: Group, first: int, end: int) -> tuple[Blocks, list[Any]]:
        """From the end backwards, as far as there are any. Those that a window has left may still be cached."""
        own = self.manager.get_blocks(request.request_id).blocks[group.index]
        each = self.tokens // group.span
        blocks = []
        for index in reversed(range(first * each, end * each)):
            is_own = index < len(own) and not own[index].is_null
            block = own[index] if is_own else self.cached(request, group, (index + 1) * group.span)
            if block is None:
                break
            blocks.append(block)
        blocks.reverse()
        skipped = end * each - len(blocks)
        ids = [NULL_BLOCK] * skipped + [block.block_id for block in blocks]
        start = skipped * group.span
        return (Blocks(ids, start, end * self.tokens, start) if blocks else Blocks()), blocks

    def last_state(self, request: Any, group: Group, end: int) -> tuple[Blocks, list[Any]]:
        """The running state moves on, so only one that vLLM has put in its prefix cache can be saved."""
        for tokens in range(end * self.tokens, 0, -self.tokens):
            if block := self.cached(request, group, tokens):
                return Blocks([block.block_id], 0, tokens), [block]
        return Blocks(), []

    def cached(self, request: Any, group: Group, tokens: int) -> Any:
        """The block that ends after `tokens` tokens in vLLM's prefix cache, or None."""
        name = request.block_hashes[tokens // self.hash_tokens - 1]
        blocks = self.manager.block_pool.get_cached_block(name, [group.index])
        return blocks[0] if blocks else None


def run_from(held: list[bool], first: int) -> int:
    """The first block from `first` on that is missing."""
    return [*held, False].index(False, min(first, len(held)))
