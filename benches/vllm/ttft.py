#!/usr/bin/env python3
"""Time to first token in vLLM: kvfabric's connector beside one server, NIXL's connector and Mooncake's.

Run it with `scripts/test-bindings ttft [FLAGS]`, as root, on a machine with two idle cores. It prints Markdown.
"""

import argparse
import importlib
import signal
from typing import Any

from hosts import two_hosts
from report import ONE_REQUEST, Results, print_measures, print_times
from sampling import Bench
from turns import Workload, progress, time_turns, waiting_turns, warm_up
from ways import BLOCK_TOKENS, PEERS, PROXY, Setup, running_ways, servers

PARTS = ["one", "chunked", "burst", "waiting"]
# The short prompts are this many to a step.
SHORT_PER_STEP = 4


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--tokens", type=int, default=512, help="of the one request, and of each of prefill's steps")
    parser.add_argument("--turns", type=int, default=5, help="of the one request. Other parts take half, rounded up")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="what to compare with")
    parser.add_argument("--our-vllm", choices=["0.32", "0.36"], default="0.36", help="the others always run 0.36")
    flags = parser.parse_args()
    # The peers send whole blocks, so a prompt that ends inside one would cost them more bytes than us.
    unit = SHORT_PER_STEP * BLOCK_TOKENS
    if flags.tokens not in range(unit, 2049, unit):
        parser.error(f"--tokens must be a multiple of {unit}, up to 2048")
    if flags.turns < 1:
        parser.error("--turns must be at least 1")
    return flags


def fetch_model() -> str:
    hub: Any = importlib.import_module("huggingface_hub")
    return str(hub.snapshot_download(servers.MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def run(flags: argparse.Namespace) -> Results:
    short_tokens = flags.tokens // SHORT_PER_STEP
    one = Workload(ONE_REQUEST, prompts=1, prompt_tokens=flags.tokens)
    chunked = Workload("a prompt in 3 chunks", prompts=1, prompt_tokens=3 * flags.tokens)
    burst = Workload("8 requests at once", prompts=8, prompt_tokens=short_tokens)
    waiting = Workload("waiting", prompts=1, prompt_tokens=short_tokens)
    fewer_turns = (flags.turns + 1) // 2
    # The hosts have no way out, so this comes first.
    model = fetch_model()

    results = Results()
    with two_hosts() as hosts:
        setup = Setup(
            hosts=hosts,
            model=model,
            step_tokens=flags.tokens,
            most_tokens=chunked.prompt_tokens,
            our_vllm=flags.our_vllm,
            peers=flags.peers,
        )
        progress("Starting the servers, which takes some minutes")
        with running_ways(setup) as ways:
            bench = Bench(hosts, ways)
            warm_up(bench, ways, one)
            if "one" in flags.parts:
                results.turns[one.name] = time_turns(bench, ways, one, flags.turns)
            # The other parts are long, and NIXL shows in them what a proxy does.
            ways = [way for way in ways if way.name != PROXY]
            if "chunked" in flags.parts:
                results.turns[chunked.name] = time_turns(bench, ways, chunked, fewer_turns)
            if "burst" in flags.parts:
                results.turns[burst.name] = time_turns(bench, ways, burst, fewer_turns)
            if "waiting" in flags.parts:
                results.waiting_cpu = waiting_turns(bench, ways, waiting, fewer_turns)
    return results


def main() -> None:
    flags = parse_flags()
    # The servers are in sessions of their own, so they end only if this process gets to end them.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    results = run(flags)
    print(f"{servers.MODEL} in float32, in steps of {flags.tokens} tokens, with kvfabric on vLLM {flags.our_vllm}.")
    if "nixl" in flags.peers:
        print("NIXL's progress threads were set to sleep between events, since each server has only one core.")
    print_measures(results)
    print_times(results)


if __name__ == "__main__":
    main()
