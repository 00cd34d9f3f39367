"""What clients and operators do to a pair: several choices and prompts, queues, retries, and other connectors.

These servers have no mirror, so KV moves straight between vLLM's own tensors, as on a GPU.
"""

import json
import time

import pytest
from models import LLAMA, random_text, save_model
from servers import (
    Process,
    alone,
    answer,
    counting,
    eventually,
    holds_no_block,
    prefill_params,
    running,
    through_proxy,
    vllm,
    vllm_command,
)

OFFER = {"do_remote_decode": True, "do_remote_prefill": False}
LEASE = 6
SEATS = 4
BLOCKS = ["--block-size", "32"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama", LLAMA)


@pytest.fixture(scope="module")
def servers(model):
    prefill = vllm("kv_producer", *BLOCKS, model=model, mirror=False, lease=LEASE)
    with running(
        prefill, vllm("kv_consumer", *BLOCKS, "--max-num-seqs", str(SEATS), model=model, mirror=False)
    ) as both:
        yield both


def offered(prefill, prompt, **more):
    return answer(prefill.ask(prompt, 1, kv_transfer_params=OFFER, **more))["kv_transfer_params"]


def assert_freed_before_the_lease_ends(prefill):
    eventually(lambda: holds_no_block(prefill))
    assert prefill.metric("kvfabric_failed_sends_total", 'reason="deadline"') == 0


def test_choices_share_one_load_and_leave_no_block_pinned(servers):
    prefill, decode = servers
    prompt = random_text(1, 200)
    choices = {"n": 3, "temperature": 1, "top_k": 1}
    with counting(decode) as counts:
        given = answer(decode.ask(prompt, kv_transfer_params=offered(prefill, prompt, **choices), **choices))
    assert [choice["token_ids"] for choice in given["choices"]] == [alone(decode, prompt)] * 3
    assert counts == {"loaded": 199, "cached": 2 * 192, "computed": 1 + 2 * 8}
    assert_freed_before_the_lease_ends(prefill)


def test_each_of_several_prompts_is_loaded_and_leaves_no_block_pinned(servers):
    prefill, decode = servers
    prompts = [random_text(seed, 50 * seed) for seed in (2, 3, 4)]
    with counting(decode) as counts:
        given = answer(decode.ask(prompts, kv_transfer_params=offered(prefill, prompts)))
    assert [choice["token_ids"] for choice in given["choices"]] == [alone(decode, prompt) for prompt in prompts]
    assert counts["computed"] == 3
    assert_freed_before_the_lease_ends(prefill)


def test_a_request_that_decode_refuses_frees_all_its_prompts(servers):
    prefill, decode = servers
    prompts = [random_text(seed, 100) for seed in (5, 6)]
    assert decode.ask(prompts, 5000, kv_transfer_params=offered(prefill, prompts)).getresponse().status == 400
    assert_freed_before_the_lease_ends(prefill)
    assert prefill.metric("kvfabric_failed_sends_total", 'reason="aborted"') == 2


def test_a_lease_lasts_while_decode_queues_the_request(servers):
    prefill, decode = servers
    # vLLM 0.36 admits a load while its seats are full, but not while its blocks are.
    streams = [decode.ask(random_text(seed, 8), 1000, stream=True) for seed in range(30 * SEATS)]
    eventually(lambda: decode.metric("num_requests_waiting") > 20 * SEATS)
    prompt = random_text(7, 200)
    before = decode.metric("kvfabric_loaded_bytes_total")
    waiting = decode.ask(prompt, kv_transfer_params=prefill_params(prefill, prompt))
    time.sleep(1.5 * LEASE)
    assert decode.metric("kvfabric_loaded_bytes_total") == before and not holds_no_block(prefill)
    for stream in streams:
        stream.close()
    assert answer(waiting)["choices"][0]["token_ids"] == alone(decode, prompt)
    assert decode.metric("kvfabric_loaded_bytes_total", 'lane="shm"') > before
    assert_freed_before_the_lease_ends(prefill)


def test_both_servers_log_their_peers_lane(servers):
    through_proxy(*servers, random_text(8, 20))
    assert all(" is reached by shm: " in server.output() for server in servers)


@pytest.fixture(scope="module")
def multi(model, tmp_path_factory):
    """A server with a second connector, which keeps prompts in files and loads them during a step."""
    ours = {"kv_connector": "KvfabricConnector", "kv_role": "kv_both"}
    ours["kv_connector_extra_config"] = {"load_timeout": 3600, "mirror": False}
    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    other["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path_factory.mktemp("store"))}
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    config["kv_connector_extra_config"] = {"connectors": [ours, other]}
    flags = ["--no-enable-prefix-caching", *BLOCKS, "--kv-transfer-config", json.dumps(config)]
    with running(Process(vllm_command(None, *flags, model=model))) as (server,):
        yield server


def test_a_prefix_that_another_connector_loaded_is_handed_off_too(servers, multi):
    decode = servers[1]
    prompt = random_text(9, 100)
    expected = multi.tokens(prompt)
    with counting(multi) as at_prefill, counting(decode) as at_decode:
        assert through_proxy(multi, decode, prompt) == expected
    assert (at_prefill["loaded"], at_decode["loaded"]) == (96, 99)
    assert_freed_before_the_lease_ends(multi)


def test_a_retry_on_another_decode_server_hears_at_once(servers, multi):
    params = offered(servers[0], prompt := random_text(20, 100))
    assert servers[1].tokens(prompt, kv_transfer_params=params) == multi.tokens(prompt, kv_transfer_params=params)
    assert "another receiver has taken the offer" in multi.output()
    assert multi.metric("kvfabric_failed_loads_total", 'lane="shm",model_name') == 1


def test_data_parallel_engines_each_hand_off_to_a_server_with_two_connectors(model, servers, multi):
    # On the CPU, each engine wants a NUMA node of its own.
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with running(vllm("kv_producer", "-dp", "2", *BLOCKS, model=model, mirror=False, environment=one_node)) as (
        prefill,
    ):
        engines = set()
        for seed in range(10, 16):
            params = offered(prefill, prompt := random_text(seed, 100))
            engines.add(params["remote_engine_id"])
            with counting(multi) as counts:
                split = multi.tokens(prompt, kv_transfer_params=params)
            assert (split, counts["loaded"]) == (alone(servers[1], prompt), 99)
        assert len(engines) == 2
        eventually(lambda: holds_no_block(prefill))
