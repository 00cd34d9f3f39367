"""Dynamo's own front end and workers, with no etcd or NATS. docs/routers.md says what to install."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest
from control import call, free_ports
from models import LLAMA, random_text, save_model
from servers import ENVIRONMENT, FLAGS, eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dynamo"), reason="ai-dynamo is not installed")
HOSTS = ["DYN_HTTP_HOST", "DYN_SYSTEM_HOST", "DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST"]


@contextmanager
def dynamo(module, flags, environment):
    command = [sys.executable, "-m", f"dynamo.{module}", "--discovery-backend", "file", *flags]
    variables = ENVIRONMENT | os.environ | dict.fromkeys(HOSTS, "127.0.0.1") | environment
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def worker_flags(model, mode, role):
    connector = json.dumps({"kv_connector": "KvfabricConnector", "kv_role": role})
    flags = ["--model", str(model), "--served-model-name", "tiny", "--enforce-eager", "--max-num-seqs", "16", *FLAGS]
    return [*flags, "--disaggregation-mode", mode, "--kv-transfer-config", connector]


def loaded_tokens(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        text = response.read().decode()
    series = re.search(r'^vllm:prompt_tokens_by_source_total\{.*"external_kv_transfer".*\} (\S+)$', text, re.MULTILINE)
    return float(series[1])


def test_dynamo_accepts_the_connector_and_its_decode_worker_loads_the_prompt(tmp_path):
    model = save_model(tmp_path / "model", "llama", LLAMA)
    port = free_ports(2)
    store = {"DYN_FILE_KV": str(tmp_path / "discovery")}
    with ExitStack() as stack:
        parts = [
            dynamo("frontend", ["--http-port", str(port)], store),
            dynamo("vllm", worker_flags(model, "prefill", "kv_producer"), store),
            dynamo("vllm", worker_flags(model, "decode", "kv_consumer"), store | {"DYN_SYSTEM_PORT": str(port + 1)}),
        ]
        processes = [stack.enter_context(part) for part in parts]

        def complete(prompt):
            body = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "temperature": 0}
            return call(f"127.0.0.1:{port}", "POST", "/v1/completions", body, {"Content-Type": "application/json"})

        def hands_off():
            assert all(process.poll() is None for process in processes), "one of Dynamo's processes has ended"
            time.sleep(1)
            # Until the workers have joined, the front end answers with no JSON.
            with suppress(OSError, json.JSONDecodeError):
                return complete([5, 6])[0] == 200 and loaded_tokens(port + 1) > 0

        eventually(hands_off, 600)
        before = loaded_tokens(port + 1)
        status, answer = complete(random_text(0, 300))
        assert status == 200 and answer["usage"]["completion_tokens"] > 0
        eventually(lambda: loaded_tokens(port + 1) == before + 299)
