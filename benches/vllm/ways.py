"""The ways to answer a prompt: each one's servers, and how it asks them."""

import http.client
import importlib
import os
import secrets
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from hosts import KV_DEVICE, Host, Hosts

sys.path.insert(0, str(Path(__file__).parents[2] / "bindings/python/vllm_tests"))
servers: Any = importlib.import_module("servers")

SINGLE = "one server"
ROUTER = "kvfabric, router"
PROXY = "kvfabric, proxy"
NIXL = "NIXL, proxy"
MOONCAKE = "Mooncake, layer-wise"

# SmolLM2-135M in float32: 30 layers, K and V, 3 heads of 64 elements.
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
BLOCK_TOKENS = 32
MOONCAKE_BOOTSTRAP_PORT = 8998
# Idle ways are paused, and their processes must not give each other up meanwhile.
PATIENCE_SECONDS = 3600
# The folder that scripts/install-vllm made.
ENVIRONMENT = Path(sys.prefix)

Prompt = list[int]


@dataclass
class Way:
    name: str
    first_token: Callable[[Prompt], int]
    prefill: Any
    decode: Any = None
    router: Any = None

    def processes(self) -> list[Any]:
        return [process for process in (self.prefill, self.decode, self.router) if process]


@dataclass
class Setup:
    hosts: Hosts
    model: str
    step_tokens: int
    """vLLM cuts a longer prompt into chunks."""
    most_tokens: int
    """Of all the prompts that are under way at once."""
    our_vllm: str
    peers: list[str]


class Launcher:
    """Starts processes on the two hosts, and remembers them."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.processes: list[Any] = []

    def start(self, host: Host, command: list[str], environment: dict[str, str]) -> Any:
        process = servers.Process(host.command(command), environment, host.http_address)
        self.processes.append(process)
        return process

    def wait_until_up(self) -> None:
        for process in self.processes:
            servers.eventually(process.is_up, 1800)

    def vllm(self, role: str | None, folders: list[str], environment: dict[str, str], **settings: Any) -> Any:
        """`folders` are those of the installed environment that the server imports from."""
        setup = self.setup
        host = setup.hosts.decode if role == "kv_consumer" else setup.hosts.prefill
        room = 2 * setup.most_tokens
        flags = [
            f"--max-num-batched-tokens={setup.step_tokens}",
            f"--max-model-len={setup.most_tokens + BLOCK_TOKENS}",
            f"--kv-cache-memory-bytes={room * TOKEN_BYTES}",
            f"--block-size={BLOCK_TOKENS}",
            # Within a turn every way gets the same prompts, so that their tokens can be compared.
            "--no-enable-prefix-caching",
            "--disable-uvicorn-access-log",
            "--worker-extension-cls=stopwatch.WorkerExtension",
        ]
        imports = [Path(__file__).parent, *(ENVIRONMENT / folder for folder in folders)]
        common = {
            "PYTHONPATH": os.pathsep.join(map(str, imports)),
            "VLLM_HOST_IP": host.kv_address,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host.kv_address,
            "KVFABRIC_HOST": host.kv_address,
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(PATIENCE_SECONDS),
            # The worker runs in the engine's process, as it does on one GPU. On the CPU it would get its own, and
            # the two would spin on a queue between them.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # For /collective_rpc, which reads the stopwatch.
            "VLLM_SERVER_DEV_MODE": "1",
        }
        command = servers.vllm_command(role, *flags, model=setup.model, **settings)
        return self.start(host, command, common | environment)

    def pair(self, folders: list[str], environment: dict[str, str], **settings: Any) -> "Pair":
        prefill = self.vllm("kv_producer", folders, environment, **settings)
        decode = self.vllm("kv_consumer", folders, environment, **settings)
        return Pair(prefill, decode)


@dataclass
class Pair:
    prefill: Any
    decode: Any


@contextmanager
def running_ways(setup: Setup) -> Iterator[list[Way]]:
    launcher = Launcher(setup)
    try:
        yield start_ways(launcher)
    except Exception:
        logs = Path(tempfile.mkdtemp(prefix="vllm-ttft-"))
        for process in launcher.processes:
            (logs / f"{process.host}-{process.port}.log").write_text(process.output())
        print(f"The servers' logs are in {logs}", file=sys.stderr)
        raise
    finally:
        for process in launcher.processes:
            process.kill()


def start_ways(launcher: Launcher) -> list[Way]:
    setup = launcher.setup
    single = launcher.vllm(None, ["0.36"], {})
    ours = start_kvfabric(launcher)
    peers = [start(launcher) for name, start in PEERS.items() if name in setup.peers]
    launcher.wait_until_up()
    router = start_router(launcher, ours)
    ways = [
        Way(SINGLE, partial(ask_one, single), single),
        Way(ROUTER, partial(ask_one, router), ours.prefill, ours.decode, router),
        Way(PROXY, partial(ask_in_sequence, ours), ours.prefill, ours.decode),
        *peers,
    ]
    for prefill in {way.prefill for way in ways}:
        call_worker(prefill, "start_stopwatch")
    return ways


def start_kvfabric(launcher: Launcher) -> Pair:
    folders = ["0.36"] if launcher.setup.our_vllm == "0.36" else []
    environment = {"KVFABRIC_KEY": secrets.token_hex(32)}
    # The pages move as they lie, as they do for the peers, and on a GPU.
    return launcher.pair(folders, environment, lane="tcp", coding="off", mirror=False, peer_timeout=PATIENCE_SECONDS)


def start_router(launcher: Launcher, pair: Pair) -> Any:
    command = [servers.PROGRAM, "router"]
    command += ["--vllm-prefill", pair.prefill.url, "--vllm-decode", pair.decode.url]
    command += ["--peer-timeout", str(PATIENCE_SECONDS)]
    # With no probes, whose prompts would get between the measured ones.
    command += ["--policy", "split", "--no-link-feedback"]
    router = launcher.start(launcher.setup.hosts.decode, command, {})
    launcher.wait_until_up()
    servers.eventually(lambda: '"lane"' in router.get("/workers"))
    return router


def start_nixl(launcher: Launcher) -> Way:
    only_tcp = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": KV_DEVICE}
    pair = launcher.pair(["0.36", "nixl"], only_tcp, connector="NixlConnector")
    return Way(NIXL, partial(ask_in_sequence, pair), pair.prefill, pair.decode)


def start_mooncake(launcher: Launcher) -> Way:
    environment = {
        "LD_LIBRARY_PATH": str(ENVIRONMENT / "mooncake/lib"),
        "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(MOONCAKE_BOOTSTRAP_PORT),
    }
    settings = {"connector": "MooncakeConnector", "mooncake_protocol": "tcp", "transfer_mode": "layerwise"}
    pair = launcher.pair(["mooncake", "0.36"], environment, **settings)
    return Way(MOONCAKE, partial(ask_mooncake, pair), pair.prefill, pair.decode)


PEERS = {"nixl": start_nixl, "mooncake": start_mooncake}


def call_worker(server: Any, method: str) -> Any:
    return servers.answer(server.start("/collective_rpc", {"method": method}))["results"][0]


def ask_one(server: Any, prompt: Prompt, **more: Any) -> int:
    return int(server.tokens(prompt, tokens=1, **more)[0])


def ask_in_sequence(pair: Pair, prompt: Prompt) -> int:
    """As NIXL's proxies do: decode is asked with prefill's answer."""
    params = servers.prefill_params(pair.prefill, prompt)
    return ask_one(pair.decode, prompt, kv_transfer_params=params)


def ask_mooncake(pair: Pair, prompt: Prompt) -> int:
    """As Mooncake's proxies do: both servers are asked at once."""
    bootstrap = f"http://{pair.prefill.host}:{MOONCAKE_BOOTSTRAP_PORT}"
    transfer_id = uuid.uuid4().hex
    to_prefill = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
    to_decode = {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": transfer_id,
        "remote_bootstrap_addr": bootstrap,
        "remote_engine_id": mooncake_engine_id(pair.prefill.host),
    }
    prefilling = pair.prefill.ask(prompt, 1, kv_transfer_params=to_prefill)
    token = ask_one(pair.decode, prompt, kv_transfer_params=to_decode)
    # Prefill answered long ago, unless it failed.
    servers.answer(prefilling)
    return token


@cache
def mooncake_engine_id(host: str) -> str:
    connection = http.client.HTTPConnection(host, MOONCAKE_BOOTSTRAP_PORT, timeout=60)
    connection.request("GET", "/query")
    return str(servers.answer(connection)["0"]["engine_id"])
