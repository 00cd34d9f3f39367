"""Models that alternate attention with a recurrent layer."""

import os
import re
from pathlib import Path

import pytest
from models import GDN, MAMBA2, random_text, save_model
from ranks import IS_OLD
from servers import alone, answer, counting, eventually, holds_no_block, router, running, through_proxy, tokens_of, vllm


@pytest.mark.parametrize("ranks", ["two_into_one", "one_into_two"])
def test_a_mamba2_hybrid_gives_a_single_servers_tokens(ranks, tmp_path):
    model = save_model(tmp_path, "granitemoehybrid", MAMBA2)
    sizes = ("2", "1") if ranks == "two_into_one" else ("1", "2")
    # On the CPU, 0.32 crashes on a Mamba2 model with a prefix cache, also with no connector.
    flags = ["--no-enable-prefix-caching"] if IS_OLD else []
    prefill = vllm("kv_producer", *flags, "-tp", sizes[0], "--max-num-batched-tokens", "256", model=model)
    with running(prefill, vllm("kv_consumer", *flags, "-tp", sizes[1], model=model)) as (_, decode):
        text = random_text(0)
        # The later ones find what the earlier ones left in both prefix caches.
        for prompt in (text[:1], text[:2], text[:30], text[:257], text, text[:600]):
            with counting(decode) as counts:
                split = through_proxy(prefill, decode, prompt)
            assert (split, counts["computed"]) == (alone(decode, prompt), 1), len(prompt)
        with running(router(prefill, decode, "--policy", "split")) as (front,):
            eventually(lambda: '"lane"' in front.get("/workers"))
            with counting(decode) as counts:
                split = tokens_of(answer(front.ask(prompt := random_text(1, 400))))
            assert split == alone(decode, prompt) and counts["loaded"] >= 399
        assert decode.metric("kvfabric_failed_loads_total") == 0
        eventually(lambda: holds_no_block(prefill) and holds_no_block(decode))


def test_a_gdn_hybrids_state_arrives_bit_for_bit(tmp_path):
    model = save_model(tmp_path, "qwen3_5_text", GDN)
    flags = ["--dtype", "bfloat16", "--worker-extension-cls", "state_probe.Probe"]
    path = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])}
    both = [vllm(role, *flags, model=model, environment=path) for role in ("kv_producer", "kv_consumer")]
    with running(*both) as (prefill, decode):
        for seed, tokens in enumerate([40, 700]):
            through_proxy(prefill, decode, random_text(seed, tokens))
        eventually(lambda: holds_no_block(prefill))
        computed = re.findall(r"computed (\S+ \d True \w+)", prefill.output())
        assert len(computed) == 2 * 2 * 2 and computed == re.findall(r"landed (\S+ \d True \w+)", decode.output())
        assert decode.metric("prompt_tokens_by_source_total", "external_kv_transfer") == 39 + 699
