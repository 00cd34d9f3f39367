"""kvfabric beside NIXL, Mooncake and the machine's ceilings. It prints the tables of docs/performance.md.

Each contender's best configuration is found first. They then take turns, and a ratio is formed within each round.
"""

import argparse
import importlib
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import engines
from measure import LARGE, TINY, Shape, Times, ceiling, head, ours, row, target

T = TypeVar("T")
Results = dict[str, list[Times]]

CEILINGS = {"Copy ceiling": ["memcpy", "streaming"], "Socket ceiling": ["socket", "reno"]}
LANES = {"shm": ["Copy ceiling", "NIXL, same host"], "tcp": ["Socket ceiling", "NIXL, TCP", "Mooncake, TCP"]}
LEADS = {"shm": ["≥ 3", "≥ 8"], "tcp": ["≥ 1.5", "≥ 7"]}
OWN_MEMORY = "`shm`, the caller's memory"
SPINNING = "`shm`, spinning"
TINY_SHARES = {"shm": "≤ 0.5", "tcp": "≤ 0.667"}


def fastest(name: str, shape: Shape, choices: list[T], run: Callable[[T, Shape], Times]) -> T:
    timed, brief = [], shape._replace(runs=shape.runs // 3)
    for choice in choices:
        try:
            timed.append((run(choice, brief).p50, choice))
        except Exception as error:
            print(f"{name} fails as {choice}: {error!r}", file=sys.stderr)
    if not timed:
        raise SystemExit(f"{name} works in no configuration")
    best = min(timed, key=lambda entry: entry[0])[1]
    print(f"{shape.name}: {name} is fastest as {best}", file=sys.stderr)
    return best


def lane(name: str, shape: Shape, layer_ms: float | None = None, flags: Sequence[str] = ()) -> Times:
    if layer_ms is None:
        result = ours(name, shape, *flags)
        return Times(result["p50_ms"], result["p99_ms"])
    return Times(*[ours(name, shape, "--layer-ms", f"{layer_ms:.3f}")["exposed_ms"]] * 2)


def race(shape: Shape, rounds: int) -> Results:
    counts = sorted({1, min(8, len(os.sched_getaffinity(0)))})
    best = {name: fastest(name, shape, choices, engines.run) for name, choices in engines.CONFIGS.items()}
    turns: dict[str, Callable[[], Times]] = {}
    for name, (limit, *rivals) in LANES.items():
        ways = [(way, threads) for way in CEILINGS[limit] for threads in counts]
        turns[limit] = partial(ceiling, *fastest(limit, shape, ways, lambda way, brief: ceiling(*way, brief)), shape)
        turns[name] = partial(lane, name, shape)
        turns |= {rival: partial(engines.run, best[rival], shape) for rival in rivals}
    turns[OWN_MEMORY] = partial(lane, "shm", shape, flags=["--caller-memory"])
    turns[SPINNING] = partial(lane, "shm", shape, flags=["--spin"])
    results: Results = {}
    for _ in range(rounds):
        for name, turn in turns.items():
            results.setdefault(name, []).append(turn())
        for name in LANES if shape in LARGE else []:
            # Prefill takes half as long again as the best peer's transfer.
            rival, brief = best_rival(name, results), shape._replace(runs=5)
            layer_ms = 1.5 * results[rival][-1].p50 / shape.layers
            results.setdefault(f"{name} layers", []).append(lane(name, brief, layer_ms))
            results.setdefault(f"{name} rival layers", []).append(engines.run(best[rival], brief, layer_ms))
    return results


def median(times: list[Times]) -> Times:
    return Times(*map(statistics.median, zip(*times, strict=True)))


def best_rival(name: str, results: Results) -> str:
    return min(LANES[name][1:], key=lambda rival: median(results[rival]).p50)


def ratios(results: Results, above: str, below: str, rank: int = 0) -> list[float]:
    return [a[rank] / b[rank] for a, b in zip(results[above], results[below], strict=True)]


def rate(shape: Shape, times: list[Times]) -> float:
    return shape.nbytes / median(times).p50 / 1e6


def show(results: dict[Shape, Results]) -> None:
    head("", *(f"`{shape.name}`, GB/s" for shape in LARGE), "`tiny`, ms at P50 / P99")
    for name in [name for own, others in LANES.items() for name in (own, *others)] + [OWN_MEMORY, SPINNING]:
        rates = [f"{rate(shape, results[shape][name]):.3g}" for shape in LARGE]
        row(f"**`{name}`**" if name in LANES else name, *rates, "{:.2f} / {:.2f}".format(*median(results[TINY][name])))
    head("ms from the last layer's release", "kvfabric", "Best peer, layer by layer", "Best peer, in bulk")
    for name, shape in [(name, shape) for name in LANES for shape in LARGE]:
        columns = [f"{name} layers", f"{name} rival layers", best_rival(name, results[shape])]
        row(f"`{name}`, `{shape.name}`", *(f"{median(results[shape][column]).p50:.3g}" for column in columns))
    head("Ratio", "Median (range)", "Target", "Met")
    for name, (limit, *_) in LANES.items():
        for shape, lead in zip(LARGE, LEADS[name], strict=True):
            own, rival, what = results[shape], best_rival(name, results[shape]), f"`{name}`, `{shape.name}`"
            target(f"{what}: rate to the ceiling's", ratios(own, limit, name), "≥ 0.95")
            target(f"{what}: rate to the best peer's", ratios(own, rival, name), lead)
            target(f"{what}: last layer to the peer's bulk", ratios(own, f"{name} layers", rival), "≤ 0.05")
            target(f"{what}: last layer to the peer's", ratios(own, f"{name} layers", f"{name} rival layers"), "≤ 1")
        for rank, what in enumerate(["median", "P99"]):
            shares = ratios(results[TINY], name, best_rival(name, results[TINY]), rank)
            target(f"`{name}`, `tiny`: {what} to the best peer's", shares, TINY_SHARES[name])
    for shape in LARGE:
        shares = ratios(results[shape], "Copy ceiling", OWN_MEMORY)
        target(f"{OWN_MEMORY}, `{shape.name}`: rate to the ceiling's", shares, "≥ 0.6")
    for rank, what in enumerate(["median", "P99"]):
        shares = ratios(results[TINY], SPINNING, "NIXL, same host", rank)
        target(f"{SPINNING}, `tiny`: {what} to NIXL's", shares, TINY_SHARES["shm"])


def plot(results: dict[Shape, Results], path: str) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(2, 3, sharey="row", height_ratios=[3, 4])
    for line, (name, others) in zip(panels, LANES.items(), strict=True):
        for panel, shape in zip(line, results, strict=True):
            rates = [rate(shape, results[shape][who]) for who in (name, *others)]
            bars = panel.barh([f"kvfabric, {name}", *others], rates, color=["#0b6bcb", "#cfd4da", "#e08a1e", "#b4532a"])
            panel.bar_label(bars, fmt="%.3g", padding=3)
            panel.set(xticks=[], xlim=(0, 1.2 * max(rates)), ylim=(len(rates) - 0.4, -0.6))
            panel.set_title(f"{shape.name}, GB/s" if name == "shm" else "", loc="left", fontsize=10)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--plot", default="target/peers.png", help="the picture to write")
    flags = parser.parse_args()
    results = {shape: race(shape, flags.rounds) for shape in (*LARGE, TINY)}
    show(results)
    plot(results, flags.plot)


if __name__ == "__main__":
    main()
