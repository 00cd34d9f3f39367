"""What the router costs before mock servers, beside the router that vLLM ships. `benches/router/run` starts this.

Each router has one core. The mock servers and the clients share the other.
"""

import argparse
import http.client
import json
import os
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mock_server import EVENT

ROUTER_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[:2]
PREFILL, DECODE = "http://127.0.0.1:18001", "http://127.0.0.1:18002"
STREAMS = 2000
SECONDS = 3.0
# The events in one write, and the seconds between writes.
PACED = "1 0.1"
FLOOD = "64 0"
PAUSED = "0 0.05"


@dataclass
class Front:
    name: str
    port: int
    process: "subprocess.Popen[bytes]"


def request(word: str) -> bytes:
    """A chat of about 1,000 tokens, whose start no other has."""
    messages = [{"role": "user", "content": f"{os.urandom(8).hex()} {word} " + "some text " * 400}]
    body = json.dumps({"model": "m", "messages": messages, "stream": True}, separators=(",", ":")).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: h\r\ncontent-type: application/json\r\n"
    return head + b"content-length: %d\r\n\r\n%s" % (len(body), body)


def read_until(connection: socket.socket, mark: bytes, read: bytes = b"") -> bytes:
    while mark not in read:
        read += connection.recv(65536) or sys.exit(f"an answer broke off: {read!r}")
        if not read.startswith(b"HTTP/1.1 200"):
            sys.exit(f"a request was refused: {read!r}")
    return read


def first_token_ms(ports: list[int], requests: int) -> list[list[float]]:
    """The ports take turns, a request each, with a pause in which a router finishes what it does afterwards."""
    times: list[list[float]] = [[] for _ in ports]
    connections = [socket.create_connection(("127.0.0.1", port), 30) for port in ports]
    for _ in range(requests):
        for connection, own in zip(connections, times, strict=True):
            message = request("short")
            began = time.perf_counter()
            connection.sendall(message)
            read = read_until(connection, b"data:")
            own.append((time.perf_counter() - began) * 1e3)
            read_until(connection, b"\r\n0\r\n\r\n", read)
            time.sleep(0.001)
    return times


def cpu_seconds(process: int) -> float:
    threads = Path(f"/proc/{process}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def stream_rates(front: Front, decode: "subprocess.Popen[bytes]") -> dict[str, float]:
    def pace(line: str) -> None:
        assert decode.stdin
        decode.stdin.write(f"{line}\n".encode())
        decode.stdin.flush()

    def events_within(seconds: float) -> int:
        events = 0
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for key, _ in selector.select(0.05):
                events += (os.read(key.fd, 1 << 18) or sys.exit("a stream broke off")).count(EVENT[:12])
        return events

    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(STREAMS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", front.port), 30))
            connection.sendall(request("endless"))
            read_until(connection, b"data:")
            selector.register(connection, selectors.EVENT_READ)
        pace(PACED)
        events_within(0.5)
        before = cpu_seconds(front.process.pid)
        paced = events_within(SECONDS) / (cpu_seconds(front.process.pid) - before)
        pace(FLOOD)
        events_within(0.5)
        flood = events_within(SECONDS) / SECONDS
        pace(PAUSED)
    time.sleep(2)
    return {"Events a second, as fast as they pass": flood, "Events a CPU second, one in each write": paced}


@contextmanager
def started(command: list[str], core: int, port: int) -> Iterator["subprocess.Popen[bytes]"]:
    pinned = ["taskset", "-c", str(core), *command]
    with subprocess.Popen(pinned, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} has ended")
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def is_ready(port: int) -> bool:
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def commands() -> dict[str, list[str]]:
    ours = [os.environ["KVFABRIC"], "router", "--max-requests", "4096", "--vllm-decode", DECODE]
    theirs = ["vllm-router", "--worker-urls", DECODE, "--policy", "round_robin", "--log-level", "error"]
    return {
        "kvfabric, two servers": [*ours, "--vllm-prefill", PREFILL, "--policy", "split"],
        "kvfabric, one server": ours,
        "vllm-router, one server": [*theirs, "--max-concurrent-requests", "4096"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    os.sched_setaffinity(0, {OTHER_CORE})
    mock = [sys.executable, str(Path(__file__).with_name("mock_server.py"))]
    with ExitStack() as stack:
        stack.enter_context(started([*mock, "18001"], OTHER_CORE, 18001))
        decode = stack.enter_context(started([*mock, "18002"], OTHER_CORE, 18002))
        fronts = [
            Front(name, port, stack.enter_context(started([*command, "--port", str(port)], ROUTER_CORE, port)))
            for port, (name, command) in enumerate(commands().items(), 18010)
        ]
        figures: dict[str, dict[str, list[float]]] = {}
        for _ in range(turns):
            direct, *through = first_token_ms([18002, *(front.port for front in fronts)], 1000)
            base = statistics.quantiles(direct, n=100)
            for front, times in zip(fronts, through, strict=True):
                own = statistics.quantiles(times, n=100)
                added = {"ms added, median": own[49] - base[49], "ms added, P99": own[98] - base[98]}
                for measure, value in (added | stream_rates(front, decode)).items():
                    figures.setdefault(measure, {}).setdefault(front.name, []).append(value)

    print("| Median (range) of the turns |", " | ".join(front.name for front in fronts), "|")
    for measure, by_front in figures.items():
        form = ".2f" if measure.startswith("ms") else ",.0f"
        cells = [f"{statistics.median(v):{form}} ({min(v):{form}} to {max(v):{form}})" for v in by_front.values()]
        print("|", measure, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
