"""LMCache, called through the two adapters that its vLLM connector uses."""

import importlib
import math
import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from measure import Shape
from store_client import HOST, Bytes, Servers, allocate, cache_dimensions, free_port, wait_for_port

ENVIRONMENT = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "WARNING"}
BLOCK_TOKENS = 16
HEAD_SIZE = 128
PATIENCE_SECONDS = 60


class Config(NamedTuple):
    # With `lmcache_driven` the server copies into the client's cache, which is shared memory. With `engine_driven`
    # the client copies, from the server's pool if that is shared, or else from the reply.
    mode: str
    shared_pool: bool = False
    chunk_tokens: int = 256

    def start(self, shape: Shape, servers: Servers) -> "Client":
        os.environ.update(ENVIRONMENT)
        port = free_port()
        servers.start(
            sys.executable,
            "-m",
            "lmcache.v1.multiprocess.server",
            f"--host={HOST}",
            f"--port={port}",
            f"--supported-transfer-mode={self.mode}",
            f"--chunk-size={self.chunk_tokens}",
            f"--shm-name={port if self.shared_pool else ''}",
            f"--l1-size-gb={2 * shape.nbytes / 2**30}",
            "--no-l1-use-lazy",
            "--eviction-policy=LRU",
            "--disable-observability",
            # Block 0 holds KV like any other.
            "--null-block-id=-1",
        )
        return Client(self, shape, port)


class Client:
    def __init__(self, config: Config, shape: Shape, port: int) -> None:
        self.torch = importlib.import_module("torch")
        self.api = importlib.import_module("lmcache.integration.vllm.vllm_multi_process_adapter")
        self.tokens = shape.blocks * BLOCK_TOKENS
        self.prompt = importlib.import_module("lmcache.v1.multiprocess.token_codec").pack_token_ids(range(self.tokens))
        wait_for_port(port)
        url = f"tcp://{HOST}:{port}"
        settings = {
            "context": importlib.import_module("zmq").Context.instance(),
            "model_name": shape.name,
            "vllm_block_size": BLOCK_TOKENS,
            "parallel_strategy": self.api.ParallelStrategy(
                mla_only=False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1
            ),
            "extra_config": {"lmcache.mp.mp_transfer_mode": config.mode},
        }
        self.scheduler = self.api.LMCacheMPSchedulerAdapter([url], **settings)
        self.worker = self.api.LMCacheMPWorkerAdapter(url, **settings)
        self.cache = self.register(shape)

    def register(self, shape: Shape) -> Bytes:
        dimensions = cache_dimensions(shape)
        memory = self.torch.from_numpy(allocate(math.prod(dimensions)))
        layers = memory.view(self.torch.bfloat16).view(*dimensions[:-1], BLOCK_TOKENS, -1, HEAD_SIZE)
        tensors = {f"layer.{index}": layer for index, layer in enumerate(layers)}
        # This order is that of LMCache's chunks, so it transposes nothing.
        self.worker.register_kv_caches(tensors, layout_hints={"kv_layout": "NHD"})
        # Registering may have moved the tensors into shared memory.
        registered = self.torch.empty(0, dtype=self.torch.uint8).set_(tensors["layer.0"].untyped_storage())
        cache: Bytes = registered.numpy()
        return cache.reshape(dimensions)

    def operation(self, blocks: list[int]) -> Any:
        return self.api.LoadStoreOp(self.prompt, [blocks], start=0, end=self.tokens)

    def put(self, blocks: list[int]) -> None:
        self.worker.submit_store_request("put", self.operation(blocks), self.worker.create_recorded_event())
        succeed(self.worker.store_futures.pop("put"))

    def look_up(self, request: str) -> None:
        self.scheduler.maybe_submit_lookup_request(request, self.prompt)
        while (found := self.scheduler.check_lookup_result(request)) is None:
            time.sleep(0.001)
        if found != self.tokens:
            raise RuntimeError(f"LMCache holds {found} of {self.tokens} tokens")
        self.scheduler.cleanup_lookup_result(request)

    def plan_get(self, blocks: list[int]) -> Callable[[], None]:
        request = uuid.uuid4().hex
        self.look_up(request)
        operation = self.operation(blocks)
        event = self.worker.create_recorded_event()

        def get() -> None:
            self.worker.submit_retrieve_request(request, operation, event)
            # vLLM would poll for it once a step, which can only be later.
            future, _ = self.worker.retrieve_futures.pop(request)
            succeed(future)

        return get


def succeed(future: Any) -> None:
    if not future.result(timeout=PATIENCE_SECONDS):
        raise RuntimeError("LMCache reports a failed transfer")
