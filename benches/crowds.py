"""What each more peer costs, and how CPU time grows with the work. It prints two tables of docs/performance.md.

Run it with a Python that has kvfabric and NumPy.
"""

import asyncio
import ctypes
import gc
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kvfabric

PEERS = 256
BLOCK_TOKENS = 16
# Each peer sends this many pages of 64 KiB.
PAGES = 16
IDLE_SECONDS = 10
ROUNDS = 9
PROCESSES = multiprocessing.get_context("spawn")


def start(pages: int, head_dim: int = 512, **settings: Any) -> kvfabric.Fabric:
    cache = np.ones((2, pages, 2, BLOCK_TOKENS, 1, head_dim), np.float16)
    return kvfabric.Fabric(cache, axes="LB2NHD", model="crowds", listen="127.0.0.1:0", **settings)


class Census(NamedTuple):
    threads: int
    descriptors: int
    kib: int

    @staticmethod
    def take() -> "Census":
        # The threads that open lanes end soon after.
        time.sleep(1)
        # glibc would keep the buffers of a burst for the next.
        ctypes.CDLL(None).malloc_trim(0)
        kib = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
        return Census(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), kib)


def burn() -> None:
    while True:
        pass


@contextmanager
def loaded_host() -> Iterator[None]:
    """Two busy loops for each core."""
    burners = [PROCESSES.Process(target=burn, daemon=True) for _ in range(2 * len(os.sched_getaffinity(0)))]
    for burner in burners:
        burner.start()
    time.sleep(1)
    yield
    for burner in burners:
        burner.kill()


def be_the_crowd(lane: str, hub: str, orders: Connection) -> None:
    """Each order is some of its fabrics, which then dial at once and send."""
    fabrics = [start(PAGES, lane=lane) for _ in range(PEERS)]
    orders.send(None)
    while chosen := fabrics[orders.recv()]:
        dials = [fabric.connect(hub) for fabric in chosen]
        peers = [dial.wait() for dial in dials]
        sends = [
            fabric.send(peer, 0, range(PAGES), PAGES * BLOCK_TOKENS).commit()
            for fabric, peer in zip(chosen, peers, strict=True)
        ]
        orders.send(len([send.wait() for send in sends]))


def be_the_hub(lane: str) -> None:
    hub = start(PEERS * PAGES, lane=lane)
    orders, theirs = PROCESSES.Pipe()
    crowd = PROCESSES.Process(target=be_the_crowd, args=(lane, hub.address, theirs), daemon=True)
    crowd.start()
    orders.recv()

    def let_in(places: range) -> int:
        orders.send(slice(places.start, places.stop))
        tables = [range(place * PAGES, (place + 1) * PAGES) for place in places]
        receives = [hub.receive(hub.accept().wait(60), 0, table, PAGES * BLOCK_TOKENS) for table in tables]
        for receive in receives:
            receive.wait()
        return int(orders.recv())

    let_in(range(1))
    one = Census.take()
    with loaded_host():
        connected = let_in(range(1, PEERS))
    many = Census.take()
    began = time.process_time()
    time.sleep(IDLE_SECONDS)
    idle = (time.process_time() - began) / IDLE_SECONDS
    crowd.kill()
    descriptors = (many.descriptors - one.descriptors) / connected
    kib = (many.kib - one.kib) / connected
    cells = f"{one.threads} and {many.threads} | {descriptors:.1f} | {kib:.0f} | {idle:.2%} | {connected}"
    print(f"| `{lane}` | {cells} |", flush=True)


class Pair:
    def __init__(self, pages: int) -> None:
        self.sender = start(pages, head_dim=16)
        self.receiver = start(pages, head_dim=16)
        self.to_sender = self.receiver.connect(str(self.sender.address)).wait()
        self.to_receiver = self.sender.accept().wait()
        self.table = np.random.default_rng(0).permutation(pages)

    def handoffs(self, count: int) -> None:
        """All under way at once."""
        sends = [self.sender.send(self.to_receiver, id, [id], BLOCK_TOKENS).commit() for id in range(count)]
        receives = [self.receiver.receive(self.to_sender, id, [id], BLOCK_TOKENS) for id in range(count)]
        for pending in sends + receives:
            pending.wait()

    def tokens(self, pages: int) -> None:
        self.chunks(1, pages)

    def chunks(self, count: int, pages: int = 16) -> None:
        receive = self.receiver.receive(self.to_sender, 0, self.table[: count * pages], count * pages * BLOCK_TOKENS)
        send = self.sender.send(self.to_receiver, 0, [], 0)
        for end in range(pages, count * pages + 1, pages):
            send.extend(self.table[:end], end * BLOCK_TOKENS)
            send.release(0, end * BLOCK_TOKENS)
            send.release(1, end * BLOCK_TOKENS)
        send.commit().wait()
        receive.wait()

    def waiters(self, count: int) -> None:
        """Tasks that all wait, and are woken one by one."""

        async def wait(id: int) -> None:
            await self.receiver.receive(self.to_sender, id, [id], BLOCK_TOKENS)

        async def run() -> None:
            for id, task in enumerate([asyncio.create_task(wait(id)) for id in range(count)]):
                await self.sender.send(self.to_receiver, id, [id], BLOCK_TOKENS).commit()
                await task

        asyncio.run(run())


def cpu_seconds(work: Callable[[int], None], size: int) -> float:
    began = time.process_time()
    work(size)
    return time.process_time() - began


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"| Lane | Threads with 1 and {PEERS} peers | Descriptors a peer | KiB a peer | Idle | Dials that got in |")
    print("|---|---|---|---|---|---|", flush=True)
    for lane in ("shm", "tcp", "quic"):
        hub = PROCESSES.Process(target=be_the_hub, args=(lane,))
        hub.start()
        hub.join()

    print("\n| Ten times the | From | CPU time, median (range) |\n|---|---|---|")
    # The cost of Python's collector grows with the number of live objects.
    gc.disable()
    pair = Pair(1 << 16)
    for work, size in [(pair.handoffs, 1000), (pair.tokens, 6400), (pair.chunks, 400), (pair.waiters, 1000)]:
        work(10 * size)
        ratios = sorted(cpu_seconds(work, 10 * size) / cpu_seconds(work, size) for _ in range(ROUNDS))
        spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"| {work.__name__} | {size * BLOCK_TOKENS if work == pair.tokens else size:,} | {spread} |")


if __name__ == "__main__":
    main()
