"""kvfabric's store beside a plain hand-off, Mooncake Store, LMCache and fio. It prints tables of docs/performance.md.

Each contender's best configuration is found first. They then take turns, and a ratio is formed within each round.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import fio
from measure import LARGE, Shape, head, ours, result_of, row, target
from store_peers import CONFIGS, LOG, Peer

# Each contender's rate in each round, in GB/s.
Rates = dict[str, list[float]]

RIVALS = {
    "shm": ["Mooncake Store, same host", "LMCache, same host"],
    "tcp": ["Mooncake Store, TCP", "LMCache, TCP"],
}
FROM_DISK = "**Get from disk, `shm`**"
FIO = "`fio`, direct reads"
TRIAL_RUNS = 2


def get_name(lane: str) -> str:
    return f"**Get from memory, `{lane}`**"


def handoff_name(lane: str) -> str:
    return f"Plain hand-off, `{lane}`"


def our_get(lane: str, shape: Shape, *flags: str) -> float:
    command = [os.environ["KVFABRIC"], "bench", "store", "--json", "--transport", lane, "--shape", shape.name]
    return float(result_of([*command, "--runs", str(shape.runs), *flags])["get_gb_per_s"])


def our_handoff(lane: str, shape: Shape) -> float:
    return shape.nbytes / float(ours(lane, shape)["p50_ms"]) / 1e6


def peer_get(peer: Peer, shape: Shape) -> float:
    return shape.nbytes / peer.time(shape.runs).p50 / 1e6


def fastest_peer(name: str, shape: Shape, running: ExitStack) -> Peer:
    """It is left running, since a start takes longer than a turn."""
    trial = shape._replace(runs=min(shape.runs, TRIAL_RUNS))
    rates: dict[Peer, float] = {}
    for config in CONFIGS[name]:
        peer = running.enter_context(closing(Peer(config, shape)))
        try:
            rates[peer] = peer_get(peer, trial)
            print(f"{shape.name}: {name} gives {rates[peer]:.3g} GB/s as {config}", file=sys.stderr)
        except RuntimeError as error:
            print(f"{shape.name}: {name} as {error}", file=sys.stderr)
            peer.close()
        for slower in sorted(rates, key=rates.__getitem__)[:-1]:
            slower.close()
    if not rates:
        raise SystemExit(f"{name} works in no configuration")
    return max(rates, key=rates.__getitem__)


def take_turns(turns: dict[str, Callable[[], float]], rounds: int) -> Rates:
    rates: Rates = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            rates[name].append(turn())
    return rates


def race_memory(lane: str, shape: Shape, rounds: int) -> Rates:
    turns: dict[str, Callable[[], float]] = {
        get_name(lane): partial(our_get, lane, shape),
        handoff_name(lane): partial(our_handoff, lane, shape),
    }
    with ExitStack() as running:
        for name in RIVALS[lane]:
            turns[name] = partial(peer_get, fastest_peer(name, shape, running), shape)
        return take_turns(turns, rounds)


def race_disk(shape: Shape, rounds: int, folder: Path) -> Rates:
    path = folder / "fio"
    # As much as the store reads, with its warm-up.
    size = (1 + shape.runs) * shape.nbytes
    fio.write(path, size)
    trials = {config: fio.read(path, config) for config in fio.CONFIGS}
    for config, rate in trials.items():
        print(f"{shape.name}: fio gives {rate:.3g} GB/s as {config}", file=sys.stderr)
    best = max(trials, key=trials.__getitem__)

    def our_turn() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            return our_get("shm", shape, "--medium", "disk", "--path", f"{own}/store")

    def fio_turn() -> float:
        # The store reads what it has just written, which a device may serve faster. So fio does too.
        fio.write(path, size)
        return fio.read(path, best)

    rates = take_turns({FROM_DISK: our_turn, FIO: fio_turn}, rounds)
    path.unlink()
    return rates


def ratios(rates: Rates, above: str, *below: str) -> list[float]:
    """In each round, to the fastest of `below`."""
    return [rate / max(rates[name][index] for name in below) for index, rate in enumerate(rates[above])]


def show(results: dict[Shape, Rates]) -> None:
    head("", *(f"`{shape.name}`, GB/s" for shape in results))
    for name in next(iter(results.values())):
        row(name, *(f"{statistics.median(rates[name]):.3g}" for rates in results.values()))
    head("Ratio", "Median (range)", "Target", "Met")
    for shape, rates in results.items():
        for lane, rivals in RIVALS.items():
            own = get_name(lane)
            if own in rates:
                what = f"Memory, `{lane}`, `{shape.name}`"
                target(f"{what}: rate to a plain hand-off's", ratios(rates, own, handoff_name(lane)), "≥ 0.9")
                target(f"{what}: rate to the faster peer's", ratios(rates, own, *rivals), "≥ 2")
        if FROM_DISK in rates:
            target(f"Disk, `shm`, `{shape.name}`: rate to `fio`'s", ratios(rates, FROM_DISK, FIO), "≥ 0.9")


def main() -> None:
    parts = [*RIVALS, "disk"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 100), metavar="N", help="timed gets in a turn")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", type=Path, default=Path("target"), help="a folder on the disk to measure")
    flags = parser.parse_args()
    if not flags.folder.is_dir():
        parser.error(f"{flags.folder} is not a folder")
    LOG.write_text("")
    results: dict[Shape, Rates] = {shape._replace(runs=flags.runs): {} for shape in LARGE}
    for shape, rates in results.items():
        for lane in RIVALS:
            if lane in flags.only:
                rates |= race_memory(lane, shape, flags.rounds)
        if "disk" in flags.only:
            with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
                rates |= race_disk(shape, flags.rounds, Path(folder))
    show(results)


if __name__ == "__main__":
    main()
