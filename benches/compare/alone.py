"""The speed targets that need no peer. It prints a table of docs/performance.md."""

import argparse
import json
import os
import re
import secrets
import subprocess
import time
import urllib.request
from itertools import product
from pathlib import Path

from measure import LARGE, TINY, ceiling, command, head, ours, target

LINK_GBPS = 2


def behind(rounds: int) -> None:
    for lane, (whose, flags) in product(("shm", "tcp"), {"the same": [], "another": ["--background-peer"]}.items()):
        busy = ["--background", LARGE[0].name, *flags]
        ratios = [ours(lane, TINY, *busy)["p99_ms"] / ours(lane, TINY)["p99_ms"] for _ in range(rounds)]
        target(f"`tiny` behind `llama8b-2k` from {whose} peer, on `{lane}`: P99 to its idle P99", ratios, "≤ 3")


def shaped(rounds: int) -> None:
    """From this network namespace to another, over a link with an MTU of 1,500."""
    for line in [
        "ip netns add far",
        "ip link add near type veth peer name far netns far",
        "ip addr add 10.99.0.1/24 dev near",
        "ip -n far addr add 10.99.0.2/24 dev far",
        "ip link set near up",
        "ip -n far link set far up",
        f"tc qdisc add dev near root tbf rate {LINK_GBPS}gbit burst 256kb latency 10ms",
    ]:
        subprocess.run(line.split(), check=True)
    os.environ["KVFABRIC_KEY"], shape = secrets.token_hex(32), LARGE[1]._replace(runs=5)

    def share(*flags: str) -> float:
        listen = ["ip", "netns", "exec", "far", *command("quic", shape, "--listen", "10.99.0.2")]
        with subprocess.Popen(listen, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as receiver:
            try:
                return 8 * float(ours("quic", shape, "--connect", "10.99.0.2", *flags)["gb_per_s"]) / LINK_GBPS
            finally:
                receiver.kill()

    target(f"`quic`: share of a link of {LINK_GBPS} Gb/s", [share() for _ in range(rounds)], "≥ 0.9")
    shares = [share("--loss-percent", "0.1", "--delay-ms", "2") for _ in range(rounds)]
    target("The same with 0.1% loss and 2 ms delay, each way", shares, "≥ 0.7")


def senders(rounds: int) -> None:
    one, many = LARGE[1]._replace(runs=80), LARGE[1]._replace(runs=10)
    turns = [(ours("shm", one, "--senders", "1"), ours("shm", many, "--senders", "16")) for _ in range(rounds)]
    target("16 senders on `shm`: total rate to one's", [b["gb_per_s"] / a["gb_per_s"] for a, b in turns], "≥ 0.9")
    target("The slowest one's part of an even share", [b["least_share"] for _, b in turns], "≥ 0.5")
    for count in (16, 64):
        # A quarter of the blocks, so that 64 senders fit the host's memory.
        each = LARGE[1]._replace(blocks=LARGE[1].blocks // 4, runs=320 // count)
        together = each._replace(blocks=count * each.blocks)
        shares, least = [], []
        for _ in range(rounds):
            result = ours("tcp", each, "--senders", str(count))
            shares.append(result["gb_per_s"] / (together.nbytes / ceiling("reno", count, together).p50 / 1e6))
            least.append(result["least_share"])
        target(f"{count} senders on `tcp`: rate to the socket ceiling's with {count} connections", shares, "≥ 0.9")
        target("The slowest one's part of an even share", least, "≥ 0.5")


def cpu_seconds(process: str) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process}/task").glob("*/schedstat")) / 1e9


def idle(rounds: int) -> None:
    """The workers of a cluster that has served one request, each connected to the router and to the other."""
    flags = ["serve", "--json", "--port", "0", "--policy", "split", "--model", "tests/goldens/tiny/llama-tied-gqa"]
    with subprocess.Popen([os.environ["KVFABRIC"], *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stderr
            url, workers = json.loads(server.stdout.readline())["url"], list[str]()
            while len(workers) < 2:
                workers += re.findall(r"\(process (\d+)\)", next(server.stderr).decode())
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{url}/v1/completions", b'{"prompt": "Hello", "max_tokens": 4}'
            ).read()
            percents = []
            for _ in range(rounds):
                before = [cpu_seconds(worker) for worker in workers]
                time.sleep(3)
                percents.append(max(cpu_seconds(w) - b for w, b in zip(workers, before, strict=True)) / 3 * 100)
        finally:
            server.terminate()
    target("An idle connected worker: % of a core", percents, "≤ 1")


def main() -> None:
    parts = {part.__name__: part for part in (behind, shaped, senders, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    head("Measure", "Median (range)", "Target", "Met")
    for name in flags.only:
        parts[name](flags.rounds)


if __name__ == "__main__":
    main()
