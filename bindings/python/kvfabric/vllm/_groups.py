"""What the connector needs to know of vLLM's KV cache groups."""

from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError
from . import _versions

# A request has one block of these, whatever its length.
SLOT_KINDS = {"Mamba", "CircularBuffer"}


@dataclass
class Group:
    """Layers that share a block table."""

    index: int
    """Among all of vLLM's groups, some of which are never handed off."""
    specs: dict[str, Any]
    block_tokens: int
    """On one rank."""
    turns: int
    """The ranks that share its positions between them, under context parallelism."""
    kinds: set[str]
    replays: bool
    """Whether vLLM computes its window again after a prefix hit, and keeps none of it in the prefix cache."""

    @property
    def is_slot(self) -> bool:
        return bool(self.kinds & SLOT_KINDS)

    @property
    def keeps_every_token(self) -> bool:
        return "FullAttention" in self.kinds

    @property
    def span(self) -> int:
        """The positions of one entry of its block table."""
        return self.block_tokens * self.turns

    def slot(self, blocks: Any, tokens: int) -> Any:
        """The block with the state after `tokens` tokens. Earlier ones are checkpoints, and later ones scratch."""
        return blocks[(tokens - 1) // self.span if "Mamba" in self.kinds else 0]


def read(config: Any, cache: Any) -> list[Group]:
    """The groups that are handed off."""
    groups = []
    for index in cache.transfer_group_ids:
        group = cache.kv_cache_groups[index]
        if group.host_resident and not config.kv_transfer_config.is_kv_consumer:
            raise ArgumentError("the kvfabric connector cannot send from a cache in host memory (HiSparse)")
        policy = _versions.policy(group)
        turns = config.parallel_config.decode_context_parallel_size if policy.dcp_sharded else 1
        specs = _versions.layer_specs(group)
        replays = policy.prefix_replay_tokens > 0
        groups.append(Group(index, specs, policy.block_size, turns, _versions.kinds(group), replays))
    return groups


def left_to_decode(config: Any, groups: list[Group]) -> int:
    """How many of a prompt's last tokens the prefill server must not compute.

    A state cannot be wound back, and decode must compute the last token for its logits. A draft model that reads ahead
    would keep guesses in the KV of the last tokens.
    """
    has_state = any(group.is_slot or group.replays for group in groups)
    return max(int(has_state), int(config.num_prefill_lookahead_tokens) - 1)
