"""Mooncake Store, called as vLLM's connector calls it: a key for each block, and a buffer for each page."""

import ctypes
import importlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from measure import Shape
from store_client import HOST, Bytes, Servers, allocate, cache_dimensions, free_port, wait_for_port

ENVIRONMENT = {
    "MC_FORCE_TCP": "1",
    # With its default queue, Mooncake refuses a request of this many pages.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": str(1 << 20),
}
LOCAL_BUFFER_BYTES = 16 << 20


class Config(NamedTuple):
    # The cache is shared memory, into which the store's process copies. Mooncake calls this a dummy client.
    shared: bool
    # The calls under way at once, each for its part of the blocks.
    threads: int = 1
    # Blocks arrive whole in a buffer, and the client copies them into their pages.
    staged: bool = False
    connections: int | None = None

    def start(self, shape: Shape, servers: Servers) -> "Client":
        os.environ.update(ENVIRONMENT, MC_STORE_MEMCPY=str(int(self.shared)))
        if self.connections:
            os.environ["MC_TCP_LANES_PER_PEER"] = str(self.connections)
        master_port = free_port()
        servers.start("mooncake_master", f"--rpc_port={master_port}", f"--metrics_port={free_port()}")
        wait_for_port(master_port)
        store_port = free_port()
        servers.start(
            "mooncake_client",
            f"--host={HOST}",
            f"--port={store_port}",
            f"--master_server_address={HOST}:{master_port}",
            "--metadata_server=P2PHANDSHAKE",
            f"--global_segment_size={4 * shape.nbytes}",
            f"--threads={self.threads}",
        )
        wait_for_port(store_port)
        return Client(self, shape, master_port, store_port)


class Client:
    def __init__(self, config: Config, shape: Shape, master_port: int, store_port: int) -> None:
        self.config = config
        self.shape = shape
        self.keys = [f"block-{index}" for index in range(shape.blocks)]
        self.threads = ThreadPoolExecutor(config.threads)
        self.store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        if config.shared:
            succeed(self.store.setup_dummy(0, LOCAL_BUFFER_BYTES, f"{HOST}:{store_port}"))
        else:
            # It lends the store no memory, so every block lies in the other process.
            succeed(self.store.setup(HOST, "P2PHANDSHAKE", 0, LOCAL_BUFFER_BYTES, "tcp", "", f"{HOST}:{master_port}"))
        self.cache = self.register(cache_dimensions(shape))
        if config.staged:
            self.staging = self.register((shape.blocks, shape.layers, 2, shape.page_bytes))

    def register(self, dimensions: tuple[int, ...]) -> Bytes:
        size = math.prod(dimensions)
        if self.config.shared:
            address = self.store.alloc_from_mem_pool(size)
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        else:
            memory = allocate(size)
        succeed(self.store.register_buffer(memory.ctypes.data, size))
        return memory.reshape(dimensions)

    def buffers(self, blocks: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        """The addresses of each block's pages, and their sizes."""
        planes = self.cache.ctypes.data + self.cache.strides[1] * np.arange(2 * self.shape.layers)
        addresses = [(planes + block * self.shape.page_bytes).tolist() for block in blocks]
        return addresses, [[self.shape.page_bytes] * len(planes)] * len(blocks)

    def put(self, blocks: list[int]) -> None:
        succeed(*self.store.batch_put_from_multi_buffers(self.keys, *self.buffers(blocks)))

    def plan_get(self, blocks: list[int]) -> Callable[[], None]:
        plan = self.plan_staged if self.config.staged else self.plan_direct
        parts = [slice(first, None, self.config.threads) for first in range(self.config.threads)]
        calls = [plan(part, blocks[part]) for part in parts]

        def get() -> None:
            for future in [self.threads.submit(call) for call in calls]:
                future.result()

        return get

    def plan_direct(self, part: slice, blocks: list[int]) -> Callable[[], None]:
        addresses, sizes = self.buffers(blocks)
        return lambda: succeed(*self.store.batch_get_into_multi_buffers(self.keys[part], addresses, sizes))

    def plan_staged(self, part: slice, blocks: list[int]) -> Callable[[], None]:
        buffers = self.staging[part]
        buffers.fill(0)
        addresses = [buffer.ctypes.data for buffer in buffers]
        sizes = [buffer.size for buffer in buffers]

        def get() -> None:
            succeed(*self.store.batch_get_into(self.keys[part], addresses, sizes))
            for block, buffer in zip(blocks, buffers, strict=True):
                self.cache[:, :, block] = buffer

        return get


def succeed(*codes: int) -> None:
    if min(codes) < 0:
        raise RuntimeError(f"Mooncake returned {min(codes)}")
