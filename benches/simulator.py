#!/usr/bin/env python3
"""The simulator beside a real cluster of one prefill and one decode worker, on the same requests.

Each pair of workload and policy has a new cluster. A burst's requests reach it in any order, which moves a short run's
median by a fifth, so there are several turns with other requests. A profile is measured just before each, since a
shared machine's speed drifts.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Sized for a 135M model on one core for each worker.
WORKLOADS = {
    "chat": "--workload chat --length-scale 0.25 --rate 1.5 --requests 36",
    "bursts": "--workload bursts --length-scale 0.08 --rate 1.3 --requests 24",
    "rag": "--workload rag --length-scale 0.08 --rate 1 --requests 24",
}
POLICIES = ["adaptive", "split", "local"]
TTFT_MS = "3000"
INTER_TOKEN_MS = "150"

# Each percentile of TTFT in ms: the real cluster's, and the simulator's.
Turn = tuple[dict[str, float], dict[str, float]]


def run(program: str, *arguments: str) -> Any:
    return json.loads(subprocess.check_output([program, *arguments, "--json"], stderr=subprocess.DEVNULL))


@contextmanager
def cluster(program: str, policy: str) -> Iterator[str]:
    """Gives its URL."""
    command = [program, "serve", "--json", "--port", "0", "--policy", policy]
    command += ["--slo", f"chat={TTFT_MS}/{INTER_TOKEN_MS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


def take_turns(program: str, workload: str, policy: str, turns: int) -> Iterator[Turn]:
    with cluster(program, policy) as url, tempfile.NamedTemporaryFile() as profile:
        for seed in range(turns):
            run(program, "profile", profile.name, "--url", url, "--prompt-tokens", "200")
            load = [*workload.split(), "--seed", str(seed), "--ttft-ms", TTFT_MS, "--inter-token-ms", INTER_TOKEN_MS]
            real = run(program, "bench", "serve", "--url", url, "--warm-up", "0", *load)
            simulated = run(program, "simulate", "--profile", profile.name, "--policy", policy, *load)
            yield real["ttft_ms"], simulated["ttft_ms"]


def cells(turns: list[Turn], percentile: str) -> str:
    real_ms = statistics.median(real[percentile] for real, _ in turns)
    errors = [simulated[percentile] / real[percentile] - 1 for real, simulated in turns]
    return f"{real_ms:,.0f} | {statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/kvfabric")
    parser.add_argument("--turns", type=int, default=3, choices=range(1, 100), metavar="N")
    flags = parser.parse_args()
    print("| Workload | Policy | Real P50, ms | Error | Real P95, ms | Error |\n|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        for policy in POLICIES:
            turns = list(take_turns(flags.program, workload, policy, flags.turns))
            print(f"| `{name}` | `{policy}` | {cells(turns, 'p50')} | {cells(turns, 'p95')} |", flush=True)


if __name__ == "__main__":
    main()
