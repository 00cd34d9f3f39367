"""Lets the ways take turns, so that a drift in the machine's speed falls on all alike."""

import random
import statistics
import sys
from dataclasses import dataclass, field

from sampling import Bench, Sample, kv_bytes
from ways import SINGLE, Prompt, Way

# The slow link needs this share of prefill's time for the KV.
LINK_SHARE = 0.6


@dataclass
class Workload:
    name: str
    prompts: int
    prompt_tokens: int

    def new_prompts(self) -> list[Prompt]:
        # Ordinary tokens of SmolLM2's vocabulary.
        return [random.choices(range(100, 40_000), k=self.prompt_tokens) for _ in range(self.prompts)]


@dataclass
class Turn:
    """The same prompts through every way. The samples are by the way's name."""

    single: Sample
    slow: dict[str, Sample] = field(default_factory=dict)
    fast: dict[str, Sample] = field(default_factory=dict)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def rotated(ways: list[Way], turn: int) -> list[Way]:
    first = turn % len(ways)
    return ways[first:] + ways[:first]


def warm_up(bench: Bench, ways: list[Way], workload: Workload) -> None:
    """A way's first request opens its connections, and touches its memory for the first time."""
    for way in ways:
        progress(f"Warming up: {way.name}")
        bench.sample(way, workload.new_prompts(), None)


def time_turns(bench: Bench, ways: list[Way], workload: Workload, count: int) -> list[Turn]:
    single = next(way for way in ways if way.name == SINGLE)
    recent = [bench.sample(single, workload.new_prompts(), None)]
    turns = []
    for number in range(count):
        progress(f"{workload.name}: turn {number + 1} of {count}")
        prompts = workload.new_prompts()
        # The link follows the machine's speed.
        prefill_seconds = statistics.median(sample.compute for sample in recent[-3:])
        slow_rate = kv_bytes(prompts) / (LINK_SHARE * prefill_seconds)
        slow = {}
        fast = {}
        for way in rotated(ways, number):
            fast[way.name] = bench.sample(way, prompts, None)
            if way is not single:
                slow[way.name] = bench.sample(way, prompts, slow_rate)
        turn = Turn(fast.pop(SINGLE), slow, fast)
        check_tokens(turn)
        recent.append(turn.single)
        turns.append(turn)
    return turns


def check_tokens(turn: Turn) -> None:
    for name, sample in [*turn.slow.items(), *turn.fast.items()]:
        if sample.tokens != turn.single.tokens:
            raise RuntimeError(f"{name} gave the tokens {sample.tokens}, but one server gave {turn.single.tokens}")


def waiting_turns(bench: Bench, ways: list[Way], workload: Workload, count: int) -> dict[str, list[float]]:
    """For each way with a decode server, the shares of a core that it took."""
    ways = [way for way in ways if way.decode]
    shares: dict[str, list[float]] = {way.name: [] for way in ways}
    for number in range(count):
        progress(f"{workload.name}: turn {number + 1} of {count}")
        for way in rotated(ways, number):
            shares[way.name].append(bench.waiting_cpu(way, workload.new_prompts()[0]))
    return shares
