"""OpenAI's and Anthropic's own clients get through the router what vLLM gives them directly."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import torch
from models import COMMON, LLAMA, save_model
from safetensors.torch import save_file
from servers import PROGRAM, Process, answer, counting, eventually, holds_no_block, router, running, vllm

TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"
)
TEXT = "How do bees make honey, and why does it keep for so many years? " * 2
ASKED = [{"role": "user", "content": TEXT}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}
# These differ between any two answers.
OF_ONE_ANSWER = {"id", "created", "created_at", "completed_at", "item_id", "call_id", "kvfabric"}


def save_adapter(folder):
    torch.manual_seed(1)
    weights = {}
    for layer in range(COMMON["num_hidden_layers"]):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        weights |= {f"{name}.lora_A.weight": torch.randn(8, 128), f"{name}.lora_B.weight": torch.randn(128, 8) / 8}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), "llama", LLAMA | {"vocab_size": 259})
    (model / "chat_template.jinja").write_text(TEMPLATE)
    flags = ["--served-model-name", "m", "--block-size", "32", "--enable-log-requests"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--enable-lora", "--lora-modules", f"tuned={save_adapter(tmp_path_factory.mktemp('adapter'))}"]

    def server(role):
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{free_port()}"}
        own = ["--kv-events-config", json.dumps(events)]
        return vllm(role, *flags, *own, model=model, environment={"VLLM_SERVER_DEV_MODE": "1"})

    with running(server("kv_producer"), server("kv_consumer")) as both:
        yield both


@pytest.fixture(scope="module")
def front(servers):
    with running(router(*servers, "--policy", "split", "--log", "json")) as (front,):
        yield front


def forget_prompts(front, servers):
    eventually(lambda: all(map(holds_no_block, servers)))
    assert front.start("/reset_prefix_cache", {"for": "both"}).getresponse().status == 200


def comparable(value):
    if hasattr(value, "model_dump"):
        return comparable(value.model_dump(warnings=False))
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items() if name not in OF_ONE_ANSWER}
    if isinstance(value, list | openai.Stream | anthropic.Stream):
        return [comparable(each) for each in value]
    return pytest.approx(value, abs=1e-2) if isinstance(value, float) else value


def chat(**more):
    usual = {"model": "m", "messages": ASKED, "max_tokens": 12, "temperature": 0}
    return lambda url: openai.OpenAI(base_url=f"{url}/v1", api_key="-").chat.completions.create(**usual | more)


def completion(**more):
    return lambda url: openai.OpenAI(base_url=f"{url}/v1", api_key="-").completions.create(model="m", **more)


def response(**more):
    usual = {"model": "m", "input": TEXT, "max_output_tokens": 16, "temperature": 0}
    return lambda url: openai.OpenAI(base_url=f"{url}/v1", api_key="-").responses.create(**usual | more)


def message(**more):
    usual = {"model": "m", "messages": ASKED, "max_tokens": 12, "extra_body": {"temperature": 0}}
    return lambda url: anthropic.Anthropic(base_url=url, api_key="-").messages.create(**usual | more)


REQUESTS = {
    "tools": chat(tools=[TOOL], tool_choice="auto"),
    "a named tool": chat(tools=[TOOL], tool_choice={"type": "function", "function": {"name": "look_up"}}),
    "a schema": chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}),
    "log probabilities": chat(logprobs=True, top_logprobs=2),
    "two choices": chat(n=2, temperature=1, seed=3),
    "penalties": chat(frequency_penalty=1.5, presence_penalty=1, extra_body={"repetition_penalty": 1.3}),
    "template arguments": chat(extra_body={"chat_template_kwargs": {"mood": "Be brief."}}),
    "a salt": chat(extra_body={"cache_salt": "pepper"}),
    "no limit": chat(max_tokens=openai.omit, messages=[{"role": "user", "content": TEXT * 7}]),
    "an adapter": chat(model="tuned"),
    "a chat's stream": chat(max_tokens=1, stream=True, stream_options={"include_usage": True}),
    "two prompts": completion(prompt=[TEXT, TEXT[::-1]], temperature=0),
    "a response": response(),
    "a response's stream": response(max_output_tokens=1, stream=True),
    "a message": message(),
    "a message's stream": message(max_tokens=1, stream=True),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_is_the_same_and_its_kv_is_handed_off(servers, front, name):
    decode = servers[1]
    forget_prompts(front, servers)
    with counting(decode) as counts:
        through = comparable(REQUESTS[name](front.url))
    assert counts["loaded"] >= len(TEXT) - 1 and decode.metric("kvfabric_failed_loads_total") == 0
    forget_prompts(front, servers)
    assert through == comparable(REQUESTS[name](decode.url))


def test_errors_and_other_routes_are_the_same(servers, front):
    for path, body in [
        ("/tokenize", {"messages": ASKED}),
        ("/v1/chat/completions", {"model": "other", "messages": ASKED}),
        ("/v1/chat/completions", {"messages": ASKED, "max_tokens": 5000, "stream": True}),
        ("/v1/completions", {"prompt": TEXT * 20}),
        ("/v1/next/year", {"a": 1}),
    ]:
        answers = [server.start(path, body).getresponse() for server in (front, servers[1])]
        through, direct = [(each.status, each.read()) for each in answers]
        assert through == direct
    eventually(lambda: all(map(holds_no_block, servers)), 15)


def test_one_id_is_in_every_log(servers, front):
    for number, request in enumerate([chat, response, message]):
        request(extra_headers={"x-request-id": f"find-me-{number}"})(front.url)
        eventually(lambda number=number: all(f"find-me-{number}" in each.output() for each in (*servers, front)), 15)


def test_probes_measure_the_link_and_are_no_requests(servers, front):
    def links():
        return [link for worker in json.loads(front.get("/workers")) for link in worker["links"]]

    assert {worker["layers"] for worker in json.loads(front.get("/workers"))} == {COMMON["num_hidden_layers"]}
    chat()(front.url)
    eventually(lambda: all(map(holds_no_block, servers)))
    before = [server.metric("request_success_total") for server in servers]
    rates = set()
    eventually(lambda: rates.add(links()[0]["gbps"]) or len(rates) > 3, 30)
    assert [server.metric("request_success_total") for server in servers] == before


def test_a_router_learns_from_kv_events_what_another_client_left_in_a_cache(servers):
    with running(Process([PROGRAM, "router", "--vllm-decode", ",".join(each.url for each in servers)])) as (front,):
        eventually(lambda: len(json.loads(front.get("/workers"))) == 2)
        for number in range(4):
            text = f"{number} {TEXT * 7}"
            holder = servers[number % 2]
            chat(messages=[{"role": "user", "content": text}])(holder.url)
            eventually(lambda: not any(worker["jobs"] for worker in json.loads(front.get("/workers"))))
            chat(messages=[{"role": "user", "content": text + " And then?"}])(front.url)
            options = json.loads(front.get("/decisions"))[-1]["options"]
            assert [option["decode_worker"] for option in options if option["cached_tokens"] > 800] == [holder.url[7:]]


def test_under_load_a_server_joins_and_another_drains_with_no_failed_request(servers, tmp_path):
    prefill, decode = servers
    (listed := tmp_path / "decode").write_text(decode.url)
    # The connector works in either role, so the prefill server can join as a decode server too.
    command = [PROGRAM, "router", "--vllm-decode", f"file:{listed}"]
    served = set()

    def load():
        while not stop:
            served.add(answer(front.ask([5] * 100, 30))["kvfabric"]["decode_worker"])

    with running(Process(command)) as (front,), ThreadPoolExecutor(3) as pool:
        stop = False
        clients = [pool.submit(load) for _ in range(3)]
        try:
            eventually(lambda: served)
            listed.write_text(f"{decode.url}\n{prefill.url}")
            eventually(lambda: len(json.loads(front.get("/workers"))) == 2)
            listed.write_text(prefill.url)
            eventually(lambda: len(served) == 2 and len(json.loads(front.get("/workers"))) == 1)
        finally:
            stop = True
        for client in clients:
            client.result()
    assert "is no longer listed" in front.output()
