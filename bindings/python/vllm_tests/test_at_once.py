"""Real servers, asked both at once as our router and llm-d's sidecar ask them.

The model is a Mamba2 hybrid, whose prefill stops a token early. The prefill server has two data-parallel engines.
"""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from control import call, free_ports, probe
from models import MAMBA2, random_text, save_model
from ranks import IS_OLD
from servers import alone, counting, eventually, holds_no_block, running, tokens_of, vllm

WHOLE_PROMPT = 2**31 - 1
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def port():
    """The first two are control ports, and the next two publish KV events."""
    return free_ports(4)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, port):
    model = save_model(tmp_path_factory.mktemp("model"), "granitemoehybrid", MAMBA2)
    flags = ["--served-model-name", "tiny", *(["--no-enable-prefix-caching"] if IS_OLD else [])]
    events = json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port + 2}"})
    prefill_flags = [*flags, "-dp", "2", "--api-server-count", "1", "--kv-events-config", events]
    # On the CPU, each engine wants a NUMA node of its own.
    environment = {"VLLM_CPU_SIM_MULTI_NUMA": "0", "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port)}
    prefill = vllm("kv_producer", *prefill_flags, model=model, environment=environment)
    with running(prefill, vllm("kv_consumer", *flags, model=model)) as both:
        yield both


def post(server, path, body, rank=0, request_id="request"):
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank), "X-Request-Id": request_id}
    return call(f"{server.host}:{server.port}", "POST", path, body | {"model": "tiny"}, headers)


def complete(server, params, rank=0, tokens=1):
    body = {"prompt": [5, 6], "max_tokens": tokens, "kv_transfer_params": params} | GREEDY
    return post(server, "/v1/completions", body, rank)[1]["kv_transfer_params"]


def describe(server, rank=0):
    return complete(server, {"kvfabric": {"describe": True}}, rank)["kvfabric"]


def at_once(ask_prefill, ask_decode):
    with ThreadPoolExecutor() as pool:
        decoded = pool.submit(ask_decode)
        return ask_prefill(), decoded.result()


def assert_nothing_is_left(prefill, decode):
    eventually(lambda: holds_no_block(prefill) and holds_no_block(decode), 60)
    assert prefill.metric("kvfabric_failed_sends_total", 'reason="deadline"') == 0


def test_each_engine_describes_its_place_and_its_ports(servers, port):
    def place(described):
        return [described[name] for name in ("dp_rank", "dp_first", "dp_size", "kv_events", "control")]

    for rank in range(2):
        assert place(describe(servers[0], rank)) == [rank, 0, 2, port + 2 + rank, f"127.0.0.1:{port + rank}"]
    assert place(describe(servers[1])) == [0, 0, 1, None, None]


def test_idle_servers_are_probed_with_no_step_and_no_request(servers):
    def work():
        names = ["request_success_total", "prompt_tokens_total", "iteration_tokens_total_count"]
        return [server.metric(name) for server in servers for name in names]

    engines = [describe(servers[0], rank) for rank in range(2)]
    decode = describe(servers[1])
    before = work()
    for engine in engines:
        status, answer = probe(engine, decode)
        assert status == 200 and [link["to"] for link in answer["links"]] == decode["ranks"][0][:1]
    assert work() == before


@pytest.mark.parametrize(
    ("path", "text", "limit", "output"),
    [
        ("/v1/completions", {"prompt": "to be completed " * 9}, "max_tokens", lambda it: it["choices"][0]["text"]),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a chat " * 20}]},
            "max_tokens",
            lambda it: it["choices"][0]["message"],
        ),
        pytest.param(
            "/v1/responses",
            {"input": "respond " * 20},
            "max_output_tokens",
            lambda it: it["output"][0]["content"],
            marks=pytest.mark.skipif(IS_OLD, reason="vLLM 0.32 ignores X-data-parallel-rank on this route"),
        ),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a message " * 15}]},
            "max_tokens",
            lambda it: it["content"],
        ),
    ],
    ids=["completions", "chat", "responses", "messages"],
)
def test_a_router_with_no_tokenizer_hands_off_the_whole_prompt(servers, path, text, limit, output):
    prefill, decode = servers
    body = text | {"temperature": 0, limit: 8}
    # vLLM puts such a number before the ids of a request's choices.
    request_id = "2_of-3"
    id = f"{request_id}.{uuid.uuid4().hex}"
    offer = {"do_remote_decode": True, "kvfabric": {"id": id}}
    entry = {"version": 1, "id": id, "ranks": describe(prefill)["ranks"], "tokens": WHOLE_PROMPT, "timed": True}
    load = {"do_remote_prefill": True, "kvfabric": entry}
    with counting(decode) as counts:
        (_, prefilled), (status, decoded) = at_once(
            lambda: post(prefill, path, body | {limit: 1, "kv_transfer_params": offer}, 0, request_id),
            lambda: post(decode, path, body | {"kv_transfer_params": load}, 0, request_id),
        )
    assert status == 200 and counts["computed"] == 1 and counts["loaded"] > 100
    assert prefilled["kv_transfer_params"]["kvfabric"]["id"] == id
    assert decoded["kv_transfer_params"]["kvfabric"]["decode_seconds"] > 0
    assert output(decoded) == output(post(decode, path, body | {"cache_salt": id})[1])
    assert [link["to"] for link in describe(prefill)["links"]] == describe(decode)["ranks"][0][:1]
    assert_nothing_is_left(prefill, decode)


def test_only_a_request_that_asks_is_timed_and_one_token_takes_no_time(servers):
    timed = {"kvfabric": {"timed": True}}
    assert complete(servers[1], timed, tokens=1) == {"kvfabric": {"decode_seconds": 0}}
    assert complete(servers[1], timed, tokens=2)["kvfabric"]["decode_seconds"] > 0
    assert complete(servers[1], {"kvfabric": {}}, tokens=2) is None


def as_llm_d(servers, port, rank, body):
    """Gives the decode server's status and answer."""
    _, engines = call(f"127.0.0.1:{port}", "GET", "/query")
    transfer = {"transfer_id": f"xfer-{uuid.uuid4()}"}
    offer = transfer | {"do_remote_decode": True, "do_remote_prefill": False}
    load = transfer | {"do_remote_decode": False, "do_remote_prefill": True}
    load["remote_bootstrap_addr"] = f"http://localhost:{port}"
    load["remote_engine_id"] = engines[str(rank)]["engine_id"]
    return at_once(
        lambda: post(servers[0], "/v1/completions", body | {"max_tokens": 1, "kv_transfer_params": offer}, rank),
        lambda: post(servers[1], "/v1/completions", body | {"kv_transfer_params": load}),
    )[1]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_llm_ds_protocol_hands_off_from_each_engine(servers, port, rank, tokens):
    prefill, decode = servers
    prompt = random_text(10 * tokens + rank, tokens)
    with counting(decode) as counts:
        _, answer = as_llm_d(servers, port, rank, {"prompt": prompt, "max_tokens": 8} | GREEDY)
    assert (counts["loaded"], counts["computed"]) == (tokens - 1, 1)
    assert tokens_of(answer) == alone(decode, prompt)
    assert_nothing_is_left(prefill, decode)


def test_a_request_of_llm_ds_that_decode_refuses_frees_prefills_blocks(servers, port):
    status, _ = as_llm_d(servers, port, 1, {"prompt": random_text(5, 100), "max_tokens": 5000})
    assert status == 400
    assert_nothing_is_left(*servers)
