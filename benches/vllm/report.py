"""Turns samples into the measures, and prints them as Markdown.

A time is compared as a multiple of its own request's compute, which takes the machine's drift out (see stopwatch.py).
The column "by the clock" has the same ratio without that correction.
"""

import math
import operator
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from sampling import Sample
from turns import Turn
from ways import MOONCAKE, NIXL, PROXY, ROUTER, SINGLE

ONE_REQUEST = "one request"
# Other programs go to whichever core is free, so they slow most the ways that keep both busy.
BUSY_CORES = 0.1
RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass
class Results:
    turns: dict[str, list[Turn]] = field(default_factory=dict)
    """By the workload's name."""
    waiting_cpu: dict[str, list[float]] = field(default_factory=dict)
    """By the way's name."""


@dataclass
class Target:
    relation: str
    limit: float


@dataclass
class Measure:
    name: str
    target: Target
    values: dict[str, list[float]]
    """For each way, one for each turn. The target is for kvfabric behind its router."""
    by_clock: list[float] = field(default_factory=list)


def relative_ttft(sample: Sample) -> float:
    return sample.ttft / sample.compute


def relative_prefill(sample: Sample) -> float:
    return sample.prefill / sample.compute


def hidden_share(turn: Turn, way: str) -> float:
    """Of the time that the slow link needs, the share that does not show as more delay than on the fast link."""
    exposed = turn.slow[way].delay - turn.fast[way].delay
    return 1 - exposed / turn.slow[way].transfer


def beyond_single(turn: Turn, way: str) -> float:
    """On the fast link, the seconds beyond what one server would have taken at the machine's speed of that moment."""
    sample = turn.fast[way]
    return sample.ttft - sample.compute * relative_ttft(turn.single)


def hidden(workload: str, turns: list[Turn]) -> Measure:
    values = {way: [hidden_share(turn, way) for turn in turns] for way in turns[0].slow}
    return Measure(f"Share of the transfer that is hidden: {workload}", Target("at least", 0.95), values)


def ttft_to_single(turns: list[Turn]) -> Measure:
    values = {
        way: [relative_ttft(turn.slow[way]) / relative_ttft(turn.single) for turn in turns] for way in turns[0].slow
    }
    by_clock = [turn.slow[ROUTER].ttft / turn.single.ttft for turn in turns]
    return Measure("TTFT, to one server's", Target("at most", 1.05), values, by_clock)


def ttft_to_peer(turns: list[Turn], peer: str) -> Measure:
    values = {
        way: [relative_ttft(turn.slow[way]) / relative_ttft(turn.slow[peer]) for turn in turns]
        for way in (ROUTER, PROXY)
    }
    by_clock = [turn.slow[ROUTER].ttft / turn.slow[peer].ttft for turn in turns]
    return Measure(f"TTFT, to that of {peer}", Target("at most", 0.75), values, by_clock)


def beyond_to_better_peer(turns: list[Turn], peers: list[str]) -> Measure:
    better = min(peers, key=lambda peer: statistics.median(beyond_single(turn, peer) for turn in turns))

    def ratio(turn: Turn, way: str) -> float:
        theirs = beyond_single(turn, better)
        # Noise can make the peer seem faster than one server, and then nothing beats it.
        return beyond_single(turn, way) / theirs if theirs > 0 else math.inf

    values = {way: [ratio(turn, way) for turn in turns] for way in (ROUTER, PROXY)}
    return Measure(f"Fast link: TTFT beyond one server's, to that of {better}", Target("at most", 0.5), values)


def prefill_to_single(turns: list[Turn]) -> Measure:
    values = {
        way: [relative_prefill(turn.slow[way]) / relative_prefill(turn.single) for turn in turns]
        for way in turns[0].slow
    }
    by_clock = [turn.slow[ROUTER].prefill / turn.single.prefill for turn in turns]
    return Measure("Prefill's own time, with the connector to without", Target("at most", 1.02), values, by_clock)


def measures(results: Results) -> Iterator[Measure]:
    for workload, turns in results.turns.items():
        yield hidden(workload, turns)
    if ONE_REQUEST in results.turns:
        turns = results.turns[ONE_REQUEST]
        peers = [peer for peer in (NIXL, MOONCAKE) if peer in turns[0].slow]
        yield ttft_to_single(turns)
        for peer in peers:
            yield ttft_to_peer(turns, peer)
        if peers:
            yield beyond_to_better_peer(turns, peers)
        yield prefill_to_single(turns)
    if results.waiting_cpu:
        yield Measure(
            "Cores that a decode server takes while it waits for KV", Target("under", 0.1), results.waiting_cpu
        )


def spread(values: list[float], digits: int = 3) -> str:
    if not values:
        return ""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def milliseconds(seconds: list[float]) -> str:
    return spread([1000 * value for value in seconds], digits=0)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")


def print_measures(results: Results) -> None:
    others = [PROXY, NIXL, MOONCAKE]
    rows = []
    for measure in measures(results):
        ours = measure.values[ROUTER]
        target = measure.target
        is_met = RELATIONS[target.relation](statistics.median(ours), target.limit)
        row = [measure.name, spread(ours), f"{target.relation} {target.limit}", "met" if is_met else "missed"]
        row.append(spread(measure.by_clock))
        row += [spread(measure.values.get(way, [])) for way in others]
        rows.append(row)
    print_table(["Median (range) of the turns", ROUTER, "Target", "Result", "By the clock", *others], rows)


def times_row(labels: list[str], samples: list[Sample]) -> list[str]:
    return [
        *labels,
        milliseconds([sample.ttft for sample in samples]),
        milliseconds([sample.prefill for sample in samples]),
        milliseconds([sample.compute for sample in samples]),
        milliseconds([sample.delay for sample in samples]),
        milliseconds([sample.transfer for sample in samples if sample.transfer]),
    ]


def print_times(results: Results) -> None:
    rows = []
    samples = []
    for workload, turns in results.turns.items():
        rows.append(times_row([workload, "none", SINGLE], [turn.single for turn in turns]))
        for way in turns[0].slow:
            rows.append(times_row([workload, "slow", way], [turn.slow[way] for turn in turns]))
        for way in turns[0].fast:
            rows.append(times_row([workload, "fast", way], [turn.fast[way] for turn in turns]))
        for turn in turns:
            samples += [turn.single, *turn.slow.values(), *turn.fast.values()]
    if rows:
        print_table(["Times in ms", "Link", "Way", "TTFT", "Prefill", "Compute", "Delay", "The link needs"], rows)
        print_disturbances(samples)


def print_disturbances(samples: list[Sample]) -> None:
    foreign = [sample.foreign_cpu for sample in samples]
    print(f"\nCores that other programs took meanwhile: {spread(foreign)}.")
    if statistics.median(foreign) > BUSY_CORES:
        print("**The machine was busy, so these figures mean little.** Run this again on idle cores.")
