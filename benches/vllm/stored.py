#!/usr/bin/env python3
"""A later turn's time to first token in vLLM, after its context was evicted: with a store, and computed again.

Run it with `scripts/test-bindings stored [FLAGS]`, on a machine with two idle cores. It prints Markdown.
"""

import argparse
import importlib
import random
import secrets
import statistics
import time
from typing import Any

from ways import BLOCK_TOKENS, TOKEN_BYTES, servers

stores: Any = importlib.import_module("stores")
ANSWER_TOKENS = 16


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--context", type=int, default=2048, help="the tokens of the earlier turns")
    parser.add_argument("--message", type=int, default=64, help="the tokens of the new message")
    parser.add_argument("--turns", type=int, default=3, help="for each link")
    parser.add_argument("--gbps", type=float, nargs="*", default=[1, 0.2, 0.02], help="paced links, after a free one")
    return parser.parse_args()


def text(tokens: int) -> list[int]:
    return random.choices(range(100, 40_000), k=tokens)


def seconds_to_first_token(server: Any, prompt: list[int], **more: str) -> float:
    """With nothing in its prefix cache."""
    servers.eventually(lambda: servers.holds_no_block(server))
    server.start("/reset_prefix_cache", {"all": True}).getresponse().read()
    began = time.monotonic()
    server.tokens(prompt, tokens=1, **more)
    return time.monotonic() - began


def measure(server: Any, flags: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The seconds of each turn with the store, and computed again under a salt that the store has never seen."""
    context = text(flags.context - ANSWER_TOKENS + 1)
    context += server.tokens(context, tokens=ANSWER_TOKENS)
    stored = []
    computed = []
    for _ in range(flags.turns):
        prompt = context + text(flags.message - 1)
        stored.append(seconds_to_first_token(server, prompt))
        computed.append(seconds_to_first_token(server, prompt, cache_salt=secrets.token_hex(8)))
    return stored, computed


def main() -> None:
    flags = parse_flags()
    with stores.running_store() as first:
        address = first.address
        sizes = ["--max-model-len", str(flags.context + flags.message + 8), "--kv-cache-memory-bytes", str(1 << 30)]
        environment = {"VLLM_SERVER_DEV_MODE": "1"}
        server = servers.vllm(
            "kv_both", "--block-size", str(BLOCK_TOKENS), *sizes, store=address, lane="tcp", environment=environment
        )
        with servers.running(server):
            first.process.kill()
            first.process.wait()
            print(
                "| link, Gb/s | with the store, ms | computed, ms | the bytes alone, ms | of computed: median, worst |"
            )
            print("|---|--:|--:|--:|--:|")
            for gbps in [None, *flags.gbps]:
                pace = ["--link-gbps", str(gbps)] if gbps else []
                with stores.running_store("--memory", "2GiB", "--coding", "off", *pace, listen=address) as store:
                    servers.eventually(lambda store=store: store.metric("ranks") == 1)
                    # The scheduler's own client dials again within two seconds.
                    time.sleep(2.5)
                    stored, computed = measure(server, flags)
                shares = [a / b for a, b in zip(stored, computed, strict=True)]
                wire = f"{flags.context * TOKEN_BYTES * 8 / gbps / 1e6:.0f}" if gbps else ""
                times = " | ".join(f"{statistics.median(each) * 1e3:.0f}" for each in (stored, computed))
                share = f"{statistics.median(shares):.3f}, {max(shares):.3f}"
                print(f"| {gbps or 'free'} | {times} | {wire} | {share} |", flush=True)


if __name__ == "__main__":
    main()
