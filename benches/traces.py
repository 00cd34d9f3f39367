#!/usr/bin/env python3
"""P95 time to first token of each policy on a modelled cluster of 2 prefill and 2 decode A100s, as a Markdown table."""

import argparse
import json
import subprocess
from typing import Any

WAYS = [
    ("split", "bulk"),
    ("split", "layerwise"),
    ("local", "layerwise"),
    ("adaptive", "bulk"),
    ("adaptive", "layerwise"),
]


def cell(run: dict[str, Any]) -> str:
    refused = f" ({run['failed'] / run['requests']:.0%} refused)" if run["failed"] else ""
    return f"{run['ttft_ms']['p95'] / 1e3:.2f}{refused}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--rates", nargs="+", required=True, help="requests a second")
    parser.add_argument("--links", nargs="+", default=["200", "10"], help="Gb/s")
    parser.add_argument("--program", default="target/release/kvfabric")
    flags = parser.parse_args()
    cluster = [flags.program, "simulate", "--json", "--profile", "a100", "--prefill", "2", "--decode", "2"]
    names = ["Rate", "Gb/s", *(", ".join(way) for way in WAYS), "Ratio"]
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for rate in flags.rates:
        for link in flags.links:
            command = [*cluster, "--trace", flags.trace, "--rate", rate, "--link-gbps", link]
            runs = [
                json.loads(subprocess.check_output([*command, "--policy", way[0], "--mode", way[1]])) for way in WAYS
            ]
            p95 = {way: run["ttft_ms"]["p95"] for way, run in zip(WAYS, runs, strict=True)}
            ratio = p95["adaptive", "layerwise"] / min(p95["split", "layerwise"], p95["local", "layerwise"])
            print(f"| {' | '.join([rate, link, *map(cell, runs), f'{ratio:.2f}'])} |", flush=True)


if __name__ == "__main__":
    main()
