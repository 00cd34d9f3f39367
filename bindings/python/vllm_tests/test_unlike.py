"""Small random models in vLLM: sliding windows, MLA, and servers of unlike parallelism."""

import json

import pytest
import torch
from models import LLAMA, random_text, save_model
from servers import alone, answer, counting, eventually, holds_no_block, router, running, through_proxy, tokens_of, vllm

WINDOWS = {"sliding_window": 50, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": None}
# On the CPU, vLLM sets its pipeline up only when it compiles the model.
TRACED = ["--compilation-config", '{"mode": 2, "backend": "eager"}']
FP8 = ["--dtype", "bfloat16", "--kv-cache-dtype", "fp8"]
CASES = {
    "windows": (
        "gemma3_text",
        {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False, **WINDOWS},
        ["--block-size", "32", "--max-num-batched-tokens", "100"],
        ["--block-size", "64"],
    ),
    "mla": (
        "deepseek_v2",
        {"num_key_value_heads": 4, "first_k_dense_replace": 4, "initializer_range": 0.06, **LATENT},
        [],
        [],
    ),
    "stages_to_ranks": ("llama", LLAMA, ["-pp", "2", *TRACED], ["-tp", "2"]),
    "fp8": ("llama", LLAMA, [*FP8, "--block-size", "32"], [*FP8, "--block-size", "64"]),
    "replicas": ("llama", {"num_key_value_heads": 1, "head_dim": 64}, ["-tp", "2"], ["-tp", "2"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tokens_are_a_single_servers(case, tmp_path):
    if case == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM's fp8 cache needs AVX-512 on the CPU")
    family, sizes, prefill_flags, decode_flags = CASES[case]
    save_model(tmp_path, family, sizes)
    text = random_text(0)
    both = vllm("kv_producer", *prefill_flags, model=tmp_path), vllm("kv_consumer", *decode_flags, model=tmp_path)
    with running(*both) as (prefill, decode):

        def with_answer(text):
            """A single server then decodes the prompt's last token too. On the CPU, MLA's prefill would differ."""
            last, *rest = alone(prefill, text)
            return [*text, last], rest

        # The later ones find what the earlier ones left in both prefix caches.
        for prompt, expected in map(with_answer, (text[:30], text[:450], text[:448], text, text[:460])):
            with counting(decode) as counts:
                split = through_proxy(prefill, decode, prompt)
            assert (split[:-1], counts["computed"]) == (expected, 1), len(prompt)
        with running(router(prefill, decode, "--policy", "split")) as (front,):
            prompt, expected = with_answer(text[100:])
            assert tokens_of(answer(front.ask(prompt)))[:-1] == expected
            assert len(json.loads(front.get("/workers"))) == 2
        assert decode.metric("kvfabric_failed_loads_total") == 0
        eventually(lambda: holds_no_block(prefill) and holds_no_block(decode))


def test_a_window_that_prefill_found_in_its_prefix_cache_fills_larger_blocks(tmp_path):
    save_model(tmp_path, *CASES["windows"][:2])
    prefill = vllm("kv_producer", "--block-size", "32", model=tmp_path)
    with running(prefill, vllm("kv_consumer", "--block-size", "128", model=tmp_path)) as (_, decode):
        text = random_text(0)
        # Prefill's window then starts at 480, and decode's first block at 384.
        prefill.tokens(text[:545])
        with counting(decode) as counts:
            split = through_proxy(prefill, decode, text[:550])
        assert (split, counts["computed"]) == (alone(decode, text[:550]), 1)
        # A hit at 512 would need the part of that block which never came.
        assert decode.tokens(text[:520]) == alone(decode, text[:520])


def test_a_preempted_prefill_is_offered_again_and_the_router_outlives_its_server(tmp_path):
    save_model(tmp_path, "llama", LLAMA | {"initializer_range": 0.1})
    # The prompt fits when it comes, but the streams before it grow while it is computed.
    tight = ["--block-size", "32", "--num-gpu-blocks-override", "33", "--max-num-batched-tokens", "16"]
    with running(vllm("kv_producer", *tight, model=tmp_path), vllm("kv_consumer", model=tmp_path)) as (prefill, decode):
        for seed in range(20):
            streams = [prefill.ask([3 + stream], 120) for stream in range(6)]
            with counting(decode) as counts:
                split = through_proxy(prefill, decode, prompt := random_text(seed))
            assert (split, counts["computed"]) == (alone(decode, prompt), 1)
            assert all(map(answer, streams))
            if "its request was preempted" in prefill.output():
                break
        else:
            pytest.fail("no prefill was preempted")
        eventually(lambda: holds_no_block(prefill))

        with running(router(prefill, decode)) as (front,):
            eventually(lambda: '"lane"' in front.get("/workers"))
            prefill.kill()
            assert front.tokens(prompt := random_text(99)) == alone(decode, prompt)
            eventually(lambda: len(json.loads(front.get("/workers"))) == 1)
