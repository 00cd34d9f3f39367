"""Conversations in real vLLM servers whose prefix caches are emptied between turns."""

import os
import signal
from types import SimpleNamespace

import pytest
from models import LLAMA, MAMBA2, random_text, save_model
from ranks import IS_OLD
from servers import alone, answer, counting, eventually, holds_no_block, router, running, tokens_of, vllm
from stores import running_store
from test_unlike import CASES, TRACED
from vllm.config import KVTransferConfig

import kvfabric
from kvfabric.vllm import _store_setup

# It gives the route that empties the prefix cache.
DEVELOPING = {"VLLM_SERVER_DEV_MODE": "1"}
BLOCK = 32
# Each with the fewest tokens that must be loaded. Of a window or a state, vLLM may keep only the prompt's end.
KINDS = {
    "windows": (*CASES["windows"][:2], [], 480),
    "mamba2": ("granitemoehybrid", MAMBA2, [], 448),
    "stages": ("llama", LLAMA, ["-pp", "2", *TRACED], 544),
}


def server(role, store, model, *flags):
    return vllm(role, "--block-size", str(BLOCK), *flags, model=model, store=store.address, environment=DEVELOPING)


def evict(*servers):
    for each in servers:
        eventually(lambda each=each: holds_no_block(each))
        assert each.start("/reset_prefix_cache", {"all": True}).getresponse().status == 200


def configuration(prefix_cache=True, **model):
    text = SimpleNamespace(rope_parameters=model.pop("rope", None))
    plain = {"revision": None, "quantization": None, "dtype": "bf16", "hf_overrides": {}, "enable_sleep_mode": False}
    return SimpleNamespace(
        cache_config=SimpleNamespace(enable_prefix_caching=prefix_cache),
        model_config=SimpleNamespace(hf_text_config=text, **plain | model),
        kv_transfer_config=KVTransferConfig(kv_connector="KvfabricConnector", kv_role="kv_producer"),
    )


def test_setup_has_vllm_treat_a_prefill_server_as_one_that_loads():
    _store_setup.prepare(config := configuration())
    transfer = config.kv_transfer_config
    assert transfer.is_kv_consumer and transfer.is_kv_producer and transfer.kv_load_failure_policy == "recompute"
    with pytest.raises(kvfabric.ArgumentError, match="prefix cache"):
        _store_setup.prepare(configuration(prefix_cache=False))


def test_setup_keeps_apart_servers_whose_kv_differs():
    changes = [{}, {"revision": "v2"}, {"quantization": "fp8"}, {"dtype": "f16"}, {"rope": {"factor": 4}}]
    assert len({_store_setup.salt(configuration(**change)) for change in changes}) == len(changes)


def test_a_conversation_over_a_pair_computes_only_each_new_message(tmp_path):
    model = save_model(tmp_path, "llama", LLAMA)
    with running_store() as store:
        both = [server("kv_producer", store, model), server("kv_consumer", store, model, "-tp", "2")]
        with running(*both) as (prefill, decode), running(router(prefill, decode, "--policy", "split")) as (front,):
            eventually(lambda: '"lane"' in front.get("/workers"))
            prompt, known = [], 0
            for turn in range(3):
                prompt += random_text(turn, 150)
                with counting(prefill) as counts:
                    reply = tokens_of(answer(front.ask(prompt, 70)))
                assert counts["loaded"] == known // BLOCK * BLOCK, turn
                assert reply == decode.tokens(prompt, tokens=70, cache_salt=os.urandom(8).hex())
                prompt += reply
                # The last token's KV was never computed.
                known = len(prompt) - 1
                evict(prefill, decode)

            with counting(prefill) as counts:
                prefill.tokens(prompt, cache_salt="another tenant")
            assert counts["loaded"] == 0
            assert prefill.metric("kvfabric_failed_loads_total") == 0

            expected = alone(prefill, prompt)
            for fault in (signal.SIGSTOP, signal.SIGKILL):
                evict(prefill, decode)
                store.process.send_signal(fault)
                assert tokens_of(answer(front.ask(prompt))) == expected
            evict(prefill, decode)


def test_a_load_that_falls_behind_keeps_what_came_and_computes_the_rest(tmp_path):
    model = save_model(tmp_path / "model", "llama", LLAMA)
    disk = ["--disk", str(tmp_path / "kv"), "--disk-size", "64MiB"]
    with running_store(*disk) as store, running(server("kv_both", store, model)) as (single,):
        prompt = random_text(0, 900)
        expected = single.tokens(prompt)
        evict(single)
        store.process.terminate()
        store.process.wait()
        # Blocks lie in the order of their coming, and only the first ten of 128 KiB stay whole.
        with open(tmp_path / "kv", "r+b") as file:
            file.seek(320 << 10)
            file.seek(10 * (128 << 10) + 4096, os.SEEK_CUR)
            file.write(bytes(8 << 20))
        with running_store(*disk, listen=store.address) as again:
            eventually(lambda: again.metric("ranks") == 1)
            eventually(lambda: alone(single, prompt[:40]) and again.metric("asked_blocks_total"))
            assert single.tokens(prompt) == expected
            eventually(lambda: single.metric("kvfabric_failed_loads_total", "store") == 1)
            evict(single)


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_turn_loads_its_whole_state(kind, tmp_path):
    if kind == "mamba2" and IS_OLD:
        pytest.skip("on the CPU, vLLM 0.32 crashes on a Mamba2 model with a prefix cache")
    family, sizes, flags, fewest = KINDS[kind]
    model = save_model(tmp_path, family, sizes)
    with running_store() as store, running(server("kv_both", store, model, *flags)) as (single,):
        prompt = random_text(0, 500)
        prompt += single.tokens(prompt, tokens=70) + random_text(1, 40)
        evict(single)
        with counting(single) as counts:
            reply = single.tokens(prompt)
        assert reply == alone(single, prompt)
        assert counts["loaded"] >= fewest and single.metric("kvfabric_failed_loads_total") == 0
        evict(single)
