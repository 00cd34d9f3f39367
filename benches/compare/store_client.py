"""The process in which another project's store is timed. It holds a paged cache, and starts the store's servers."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
from measure import Shape
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
HOST = "127.0.0.1"


class Servers(ExitStack):
    def start(self, *command: str) -> None:
        server = self.enter_context(subprocess.Popen(command))
        self.callback(server.kill)


class Client(Protocol):
    # Indexed by layer, K or V, block and byte. It has twice the blocks of a request.
    cache: Bytes

    def put(self, blocks: list[int]) -> None: ...

    def plan_get(self, blocks: list[int]) -> Callable[[], None]:
        """A call that returns when the request has landed in these blocks. What can be prepared is not timed."""


class Config(Protocol):
    def start(self, shape: Shape, servers: Servers) -> Client: ...


def cache_dimensions(shape: Shape) -> tuple[int, ...]:
    return shape.layers, 2, 2 * shape.blocks, shape.page_bytes


def allocate(size: int) -> Bytes:
    # numpy asks for huge pages for an array this large.
    raw = np.zeros(size + 4096, np.uint8)
    return raw[-raw.ctypes.data % 4096 :][:size]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for_port(port: int) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"no server listens on port {port}")


class Request:
    """It is put from one shuffled half of the cache, and got into the other."""

    def __init__(self, shape: Shape, client: Client) -> None:
        random = np.random.default_rng(1)
        shuffled = random.permutation(2 * shape.blocks).tolist()
        self.client = client
        self.sources: list[int] = shuffled[: shape.blocks]
        self.sinks: list[int] = shuffled[shape.blocks :]
        words = random.bit_generator.random_raw(shape.nbytes // 8)
        self.contents = words.view(np.uint8).reshape(shape.blocks, shape.layers, 2, shape.page_bytes)
        for block, content in zip(self.sources, self.contents, strict=True):
            client.cache[:, :, block] = content
        client.put(self.sources)
        client.cache[:, :, self.sources] = 0

    def time_get(self) -> float:
        """In milliseconds."""
        cache = self.client.cache
        cache[:, :, self.sinks] = 0
        get = self.client.plan_get(self.sinks)
        began = time.perf_counter()
        get()
        took = time.perf_counter() - began
        for block, content in zip(self.sinks, self.contents, strict=True):
            if not np.array_equal(cache[:, :, block].view(np.uint64), content.view(np.uint64)):
                raise RuntimeError(f"block {block} arrived wrong")
        return 1e3 * took


def main() -> None:
    """The parent sends a configuration and a shape, and then numbers of runs. Each is answered with their times."""
    parent = Connection(int(sys.argv[1]))
    config: Config = parent.recv()
    shape: Shape = parent.recv()
    with Servers() as servers:
        request = Request(shape, config.start(shape, servers))
        while True:
            runs = parent.recv()
            times = [request.time_get() for _ in range(1 + runs)]
            parent.send(times[1:])


if __name__ == "__main__":
    main()
