"""The shapes, and timing kvfabric and the ceilings on them."""

import json
import math
import os
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Shape(NamedTuple):
    name: str
    layers: int
    blocks: int
    page_bytes: int
    runs: int

    @property
    def nbytes(self) -> int:
        return self.layers * self.blocks * 2 * self.page_bytes


LARGE = [Shape("llama8b-2k", 32, 128, 32768, 9), Shape("llama70b-tp8-2k", 80, 128, 4096, 9)]
TINY = Shape("tiny", 32, 1, 32768, 1000)


class Times(NamedTuple):
    """Milliseconds."""

    p50: float
    p99: float

    @staticmethod
    def of(runs: Sequence[float]) -> "Times":
        return Times(*(sorted(runs)[math.ceil(rank * len(runs)) - 1] for rank in (0.5, 0.99)))


def command(lane: str, shape: Shape, *flags: str) -> list[str]:
    sizes = f"--layers {shape.layers} --blocks {shape.blocks} --page-bytes {shape.page_bytes} --runs {shape.runs}"
    return [os.environ["KVFABRIC"], "bench", "transfer", "--json", "--transport", lane, *sizes.split(), *flags]


def ours(lane: str, shape: Shape, *flags: str) -> dict[str, Any]:
    return result_of(command(lane, shape, *flags))


def result_of(arguments: list[str]) -> dict[str, Any]:
    """The program itself fails if a byte is wrong."""
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr.strip())
    return dict(json.loads(done.stdout))


def ceiling(way: str, threads: int, shape: Shape) -> Times:
    sizes = [threads, shape.nbytes // shape.page_bytes, shape.page_bytes, shape.runs]
    return Times.of([float(ms) for ms in subprocess.check_output(["ceilings", way, *map(str, sizes)]).split()])


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):.3g} ({ordered[0]:.3g} to {ordered[-1]:.3g})"


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def head(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def target(name: str, values: Sequence[float], bound: str) -> None:
    """A row for a figure that was measured once in each round. `bound` is like "≥ 0.9"."""
    middle, limit = statistics.median(values), float(bound[2:])
    row(name, spread(values), bound, "yes" if (middle >= limit if bound[0] == "≥" else middle <= limit) else "**no**")
