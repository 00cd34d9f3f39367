"""Real vLLM servers and a router, as processes.

The servers run whichever vLLM this Python finds, so PYTHONPATH chooses the version (see scripts/install-vllm).
"""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = os.environ.get("KVFABRIC", str(Path(__file__).parents[3] / "target/release/kvfabric"))
FLAGS = ["--dtype", "float32", "--max-model-len", "1024", "--kv-cache-memory-bytes", str(256 << 20)]
ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}


def eventually(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result


class Process:
    """An HTTP server on a port of its own, killed with all its children when a `with` block ends."""

    def __init__(self, command, environment=None, host="127.0.0.1"):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.host = host
        self.url = f"http://{host}:{self.port}"
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "--host", host, "--port", str(self.port)],
            env=ENVIRONMENT | os.environ | (environment or {}),
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        sys.stderr.write(self.output()[-12_000:])

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def output(self):
        return os.pread(self.log.fileno(), 1 << 28, 0).decode(errors="replace")

    def is_up(self):
        assert self.process.poll() is None, f"the server at {self.url} has ended"
        with suppress(OSError):
            return self.start("/health").getresponse().status == 200

    def start(self, path, body=None):
        connection = http.client.HTTPConnection(self.host, self.port, timeout=300)
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"content-type": "application/json"}
        )
        return connection

    def get(self, path):
        return self.start(path).getresponse().read().decode()

    def ask(self, prompt, tokens=8, **more):
        """Starts a greedy completion. `answer` ends it, and closing it aborts it."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.start("/v1/completions", body | more)

    def tokens(self, prompt, **more):
        return tokens_of(answer(self.ask(prompt, **more)))

    def metric(self, name, label=""):
        """The sum of the series whose labels contain `label`. A series that has not been used yet counts as 0."""
        text = self.get("/metrics")
        lines = re.findall(rf"^vllm:{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
        # Even a metric with no series is declared, so a misspelt name does not pass for 0.
        family = re.sub(r"_(sum|count|bucket)$", "", name)
        assert lines or f"# TYPE vllm:{family} " in text, f"the server has no metric {name}"
        return sum(float(value) for labels, value in lines if label in labels)


def answer(connection):
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return json.load(response)


def tokens_of(completion):
    return completion["choices"][0]["token_ids"]


def vllm_command(role, *flags, model=MODEL, connector="KvfabricConnector", **settings):
    """With None for a role, the server has no connector."""
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += [] if "--compilation-config" in flags else ["--enforce-eager"]
    command += FLAGS
    if role:
        config = {"kv_connector": connector, "kv_role": role, "kv_load_failure_policy": "recompute"}
        command += ["--kv-transfer-config", json.dumps(config | {"kv_connector_extra_config": settings})]
    return [*command, "--max-num-seqs", "16", "--enable-prompt-tokens-details", *flags]


def vllm(role, *flags, environment=None, **settings):
    return Process(vllm_command(role, *flags, **settings), environment)


def router(prefill, decode, *flags):
    return Process([PROGRAM, "router", "--vllm-prefill", prefill.url, "--vllm-decode", decode.url, *flags])


@contextmanager
def running(*processes):
    with ExitStack() as stack:
        for process in processes:
            stack.enter_context(process)
        eventually(lambda: all(process.is_up() for process in processes), 600)
        yield processes


def prefill_params(prefill, prompt):
    """The first half of what a proxy for the NIXL connector does."""
    unknown = dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    params = {"do_remote_decode": True, "do_remote_prefill": False} | unknown
    return answer(prefill.ask(prompt, 1, kv_transfer_params=params))["kv_transfer_params"]


def through_proxy(prefill, decode, prompt):
    return decode.tokens(prompt, kv_transfer_params=prefill_params(prefill, prompt))


def alone(server, prompt):
    """A single server's tokens. The salt keeps its prefix cache out of it, both now and later."""
    return server.tokens(prompt, cache_salt=os.urandom(8).hex())


@contextmanager
def counting(decode):
    """Afterwards, the prompt tokens that the server computed, found in its cache, and loaded."""
    sources = {"computed": "local_compute", "cached": "local_cache_hit", "loaded": "external_kv_transfer"}

    def read():
        return {name: decode.metric("prompt_tokens_by_source_total", source) for name, source in sources.items()}

    before, counts = read(), {}
    yield counts
    counts |= {name: count - before[name] for name, count in read().items()}


def holds_no_block(server):
    return server.metric("kv_cache_usage_perc") == 0
