"""What no CPU server can run: vLLM's own specs over tensors laid out as on a GPU, which need no mirror."""

from dataclasses import dataclass
from types import SimpleNamespace as Fake
from unittest.mock import patch

import pytest
import torch
import vllm
from ranks import IS_OLD, Server, attention, latent, specs
from servers import eventually
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.worker import ubatching

import kvfabric
from kvfabric.vllm import KvfabricConnector, _params, _settings, _versions
from kvfabric.vllm._messages import Blocks

FULL = "FullAttentionManager"
TOKENS = 41
OURS, THEIRS = [7, 2, 9], [4, 11, 1]
MODES = specs.KVQuantMode
only_new = pytest.mark.skipif(IS_OLD, reason="vLLM 0.32 has no such spec")


def name(number, part="self_attn.attn"):
    return f"model.layers.{number}.{part}"


def bits(tensor):
    return tensor.view(torch.uint8)


def rows(server, layer, rank, blocks):
    """A request's rows, as [head][row][byte]."""
    pages = bits(server.tensors[rank][layer]).unflatten(0, (12, -1))[blocks].flatten(0, 1)
    return pages.transpose(0, 1).flatten(1, 2)


def all_heads(server, layer, blocks, total):
    """Over the ranks, with one of each set of replicas."""
    step = max(1, server.ranks // total)
    return torch.cat([rows(server, layer, rank, blocks) for rank in range(0, server.ranks, step)])


def make_replicas_equal(server, layer, total):
    step = max(1, server.ranks // total)
    for rank in range(server.ranks):
        server.tensors[rank][layer].copy_(server.tensors[rank - rank % step][layer].clone())


def hand_off(prefill, decode, ours=None, theirs=None):
    source = prefill.offer(ours or {0: Blocks(OURS, 0, TOKENS)}, TOKENS)
    decode.load(source, theirs or {0: Blocks(THEIRS, 0, TOKENS)})
    prefill.end_step()
    whole = decode.wait_until_loaded()
    if whole:
        prefill.wait_until_sent()
    return whole


@pytest.mark.parametrize("layouts", [("LBHNC", "LBHNC"), ("LBNHC", "LBHNC"), ("BLHNC", "LBNHC"), ("LBHNC", "BLNHC")])
@pytest.mark.parametrize("ranks", [(1, 1), (4, 2), (2, 4)])
def test_layers_with_their_own_head_counts_and_sizes_reach_unlike_ranks(layouts, ranks):
    totals = {name(0): 8, name(1): 2, name(2): 4}

    def server(size, layout):
        layers = {
            name(0): attention(8 // size),
            name(1): attention(max(1, 2 // size), 32, head_size_v=8),
            name(2): attention(4 // size, dtype=torch.uint8, kv_quant_mode=MODES.FP8_PER_TENSOR),
        }
        return Server([(FULL, layers)], size, layout=layout, head_counts=totals)

    with server(ranks[0], layouts[0]) as prefill, server(ranks[1], layouts[1]) as decode:
        make_replicas_equal(prefill, name(1), 2)
        assert hand_off(prefill, decode)
        for layer, total in totals.items():
            sent = all_heads(prefill, layer, OURS, total)[:, :TOKENS]
            assert torch.equal(all_heads(decode, layer, THEIRS, total)[:, :TOKENS], sent)
            assert torch.equal(rows(decode, layer, ranks[1] - 1, THEIRS)[-1, :TOKENS], sent[-1])


def test_a_plain_cache_is_a_pool_and_kernel_blocks_split_its_pages():
    def server(block_size, **more):
        return Server([(FULL, {name(layer): attention(2, block_size=block_size) for layer in range(3)})], **more)

    with server(16) as prefill, server(64, kernel_block=32, zeroes=True) as decode:
        assert decode.connectors[0].worker.caches[0].fabric.layout.block_tokens == 32
        assert hand_off(prefill, decode, theirs={0: Blocks([5], 0, TOKENS)})
        landed = rows(decode, name(2), 0, [5])
        assert torch.equal(landed[:, :TOKENS], rows(prefill, name(2), 0, OURS)[:, :TOKENS])
        assert not landed[:, TOKENS:].any() and rows(decode, name(2), 0, [4, 6]).all()


def sparse_model(block_size=16):
    """As DeepSeek V3.2 and V4 keep theirs."""
    packed = {"kv_quant_mode": MODES.FP8_PER_TENSOR, "state_content_bytes": 584}
    return {
        name(0): latent(512, torch.uint8, block_size, tokens_per_state=4, alignment=576, **packed),
        name(0, "indexer.k_cache"): latent(132, torch.uint8, block_size, cache_role=specs.SparseCacheRole.INDEXER),
        name(1): latent(576, block_size=block_size, tokens_per_state=4),
    }


def test_sparse_attention_moves_its_indexer_and_packed_pages_whole():
    with Server([(FULL, sparse_model())], 2) as prefill, Server([(FULL, sparse_model())], 4, zeroes=True) as decode:
        for layer in sparse_model():
            make_replicas_equal(prefill, layer, 1)
        assert hand_off(prefill, decode)
        for rank in range(4):
            for layer in (name(0), name(0, "indexer.k_cache")):
                assert torch.equal(rows(decode, layer, rank, THEIRS), rows(prefill, layer, 0, OURS))
            compressed = rows(decode, name(1), rank, THEIRS)
            assert torch.equal(compressed[:, :11], rows(prefill, name(1), 0, OURS)[:, :11])
            assert not compressed[:, 11:].any()


def test_packed_pages_of_another_size_are_refused_and_not_cut():
    with Server([(FULL, sparse_model())]) as prefill, Server([(FULL, sparse_model(32))]) as decode:
        assert not hand_off(prefill, decode)
        assert "failed_loads none mismatch" in decode.connectors[0].stats.data


def fp4(heads):
    """vLLM's class for NVFP4 imports FlashInfer, so this declares the same four components."""

    @dataclass(frozen=True, kw_only=True)
    class Spec(specs.AttentionSpec, specs.MultiComponentSpec):
        slice_for_tp_transfer = specs.MultiComponentSpec.slice_for_tp_transfer

    sizes = {"k_data": 8, "k_scale": 1, "v_data": 8, "v_scale": 1}
    parts = tuple((part, attention(heads, dtype=torch.uint8, state_content_bytes=size)) for part, size in sizes.items())
    shape = {"block_size": 16, "num_kv_heads": heads, "head_size": 16, "state_content_bytes": 18}
    return Spec(**shape, dtype=torch.uint8, kv_quant_mode=MODES.NVFP4, component_specs=parts)


def scaled(heads):
    return attention(heads, dtype=torch.int8, kv_quant_mode=MODES.INT8_PER_TOKEN_HEAD, state_content_bytes=40)


def slotted(heads):
    return attention(heads, num_head_slots=2 * heads, state_content_bytes=32, kv_head_major_slots=True)


@only_new
@pytest.mark.parametrize("spec", [fp4, scaled, slotted])
def test_quantised_pages_are_shared_between_ranks_as_vllm_slices_them(spec):
    with Server([(FULL, {name(0): spec(2)})], 2) as prefill, Server([(FULL, {name(0): spec(4)})]) as decode:
        assert hand_off(prefill, decode)
        shares = [spec(2).slice_for_tp_transfer(bits(tensors[name(0)])) for tensors in prefill.tensors]
        for part, view in spec(4).slice_for_tp_transfer(bits(decode.tensors[0][name(0)])).items():
            assert torch.equal(view[THEIRS[:2]], torch.cat([share[part][OURS[:2]] for share in shares], 1))


def recurrent(ranks):
    """A GDN layer with 4 key heads and 8 value heads, each of size 2."""
    parts = {"q": 8 // ranks, "k": 8 // ranks, "v": 16 // ranks}
    shapes = ((3, 32 // ranks), (8 // ranks, 2, 2))
    kind = specs.MambaAttentionBackendEnum.GDN_ATTN
    spec = specs.MambaSpec(block_size=64, shapes=shapes, dtypes=(torch.bfloat16, torch.float32), mamba_type=kind)
    return spec if IS_OLD else mamba_utils.create_conv_temporal_state_spec(spec, parts)


def hybrid(ranks, **more):
    states = {name(layer, "linear_attn"): recurrent(ranks) for layer in (0, 2)}
    return Server([(FULL, {name(1): attention(4 // ranks)}), ("MambaManager", states)], ranks, **more)


def hybrid_tables(blocks, slot):
    return {0: Blocks(blocks, 0, TOKENS), 1: Blocks([slot], 0, TOKENS)}


def test_a_recurrent_state_is_gathered_by_projection():
    def state(server, rank, slot):
        size = server.ranks
        page = bits(server.tensors[rank][name(2, "linear_attn")])[slot].flatten()
        conv, temporal = page.split([3 * 64 // size, 128 // size])
        return [*conv.view(3, -1).split([16 // size, 16 // size, 32 // size], dim=1), temporal[None]]

    with hybrid(2) as prefill, hybrid(1) as decode:
        assert hand_off(prefill, decode, hybrid_tables(OURS, 3), hybrid_tables(THEIRS, 5))
        for landed, *shares in zip(state(decode, 0, 5), state(prefill, 0, 3), state(prefill, 1, 3), strict=True):
            assert torch.equal(landed, torch.cat(shares, dim=1))


def test_context_parallel_ranks_each_get_their_turns():
    def server(ranks):
        return Server([(FULL, {name(0): latent(64)})], ranks, turns=ranks)

    with server(1) as prefill, server(2) as decode:
        assert hand_off(prefill, decode, theirs={0: Blocks(THEIRS[:2], 0, TOKENS)})
        for rank in range(2):
            own = [token for token in range(TOKENS) if token // 4 % 2 == rank]
            landed = rows(decode, name(0), rank, THEIRS[:2])[:, : len(own)]
            assert torch.equal(landed, rows(prefill, name(0), 0, OURS)[:, own])


def test_packed_pages_under_context_parallelism_name_the_flag_that_they_need():
    with pytest.raises(kvfabric.ArgumentError, match="give --cp-kv-cache-interleave-size 16"):
        Server([(FULL, sparse_model())], 2, turns=2).__enter__()


def test_a_cache_with_keys_alone_is_shared_by_head():
    def server(ranks):
        return Server([(FULL, {name(0): attention(4 // ranks, head_size_v=0)})], ranks)

    with server(2) as prefill, server(1) as decode:
        assert hand_off(prefill, decode)
        sent = all_heads(prefill, name(0), OURS, 4)[:, :TOKENS]
        assert torch.equal(rows(decode, name(0), 0, THEIRS)[:, :TOKENS], sent)


def drafted(draft="eagle head", order=1, **more):
    layers = [name(0), name(1), "mtp.layers.0.self_attn.attn"][::order]
    return Server([(FULL, dict.fromkeys(layers, attention(2)))], draft=draft, **more)


def test_draft_layers_are_matched_by_name_and_another_draft_is_refused():
    with drafted() as prefill, drafted(order=-1) as decode, drafted("another") as other:
        assert hand_off(prefill, decode)
        for layer in prefill.tensors[0]:
            assert torch.equal(rows(decode, layer, 0, THEIRS)[:, :TOKENS], rows(prefill, layer, 0, OURS)[:, :TOKENS])
        assert not hand_off(prefill, other)


def test_a_stage_without_the_draft_commits_though_vllm_never_ends_its_saves():
    with drafted(is_last_stage=False) as prefill, drafted() as decode:
        decode.load(prefill.offer({0: Blocks(OURS, 0, TOKENS)}, TOKENS), {0: Blocks(THEIRS, 0, TOKENS)})
        prefill.connectors[0].get_transfer_results(set())
        assert decode.wait_until_loaded()


def released_by(connector, call, layer):
    """The layers that one of vLLM's calls releases."""
    sender = connector.worker.sender
    before = set(sender.written.waiting)
    connector.wait_for_layer_load(layer) if call == "before" else connector.save_kv_layer(layer, None, None)
    return {sender.cache.layers[place].name for place in before - sender.written.waiting}


def run_step(prefill, layers, groups=None):
    """Gives what each call releases, where these layers each call before and after their attention."""
    prefill.offer(groups or {0: Blocks(OURS, 0, TOKENS)}, TOKENS)
    released = [released_by(prefill.connectors[0], call, layer) for layer in layers for call in ("before", "after")]
    prefill.end_step()
    return released


def test_layers_leave_as_they_are_written_from_the_second_step_on():
    with hybrid(1) as prefill:
        assert run_step(prefill, [name(1)], hybrid_tables(OURS, 3)) == [set(), set()]
        assert run_step(prefill, [name(1)], hybrid_tables(OURS, 3)) == [{name(0, "linear_attn"), name(1)}, set()]


def test_drafts_and_states_that_are_settled_after_sampling_wait_for_the_end_of_the_step():
    with drafted() as prefill:
        steps = [run_step(prefill, [name(0), "mtp.layers.0.self_attn.attn"]) for _ in range(2)]
        assert steps[1] == [{name(0)}, set(), set(), set()]
    with hybrid(1, settles_states_late=True) as prefill:
        steps = [run_step(prefill, [name(1)], hybrid_tables(OURS, 3)) for _ in range(2)]
        assert steps[1] == [{name(1)}, set()]


def plain(layers):
    return Server([(FULL, {name(layer): attention(2) for layer in range(layers)})])


def test_the_last_layer_brings_the_commit():
    with plain(1) as prefill, plain(1) as decode:
        run_step(prefill, [name(0)])
        decode.load(prefill.offer({0: Blocks(OURS, 0, TOKENS)}, TOKENS), {0: Blocks(THEIRS, 0, TOKENS)})
        prefill.connectors[0].wait_for_layer_load(name(0))
        assert decode.wait_until_loaded()


def test_a_layer_that_runs_twice_leaves_after_its_last_run():
    with plain(3) as prefill:
        steps = [run_step(prefill, [name(0), name(1), name(1), name(2)]) for _ in range(2)]
        assert steps[1][::2] == [{name(0)}, set(), {name(1)}, {name(2)}]


def test_under_dual_batch_overlap_a_layer_leaves_after_its_second_half():
    with plain(2) as prefill:
        run_step(prefill, [name(0)])
        with patch.object(ubatching, "dbo_enabled", lambda: True):
            assert run_step(prefill, [name(0), name(0)]) == [set(), set(), {name(0)}, set()]


def test_a_server_hands_off_again_after_sleep_and_ends_what_was_under_way():
    with hybrid(1) as prefill, hybrid(1) as decode:
        (connector,) = prefill.connectors
        decode.load(prefill.offer(hybrid_tables(OURS, 3), TOKENS), hybrid_tables(THEIRS, 5))
        eventually(lambda: decode.has_loaded() or decode.connectors[0].worker.caches[0].peers.down)
        connector.unregister_kv_caches()
        connector.unregister_kv_caches()
        assert not decode.wait_until_loaded() and connector.build_connector_worker_meta().offers_ended
        connector.stats.reset()
        with prefill.as_rank(0):
            connector.restore_kv_caches()
        assert hand_off(prefill, decode, hybrid_tables(OURS, 3), hybrid_tables(THEIRS, 5))


def test_a_server_that_is_given_no_image_takes_the_word_of_prefill_for_it():
    def digest(images, told=None):
        params = {"do_remote_prefill": True, "kvfabric": {"media": told}}
        features = [Fake(identifier=image) for image in images]
        request = Fake(prompt_token_ids=[1, 2], lora_request=None, mm_features=features, kv_transfer_params=params)
        return _params.digest(request, 2)

    assert digest(["cat"]) == digest([], told=["cat"])
    assert digest(["cat"]) != digest(["dog"], told=["cat"])
    assert digest([]) == digest([], told=[["cat"]]) != digest(["cat"])


def test_decode_keeps_full_graphs_and_pages_are_head_major():
    with hybrid(1) as server:
        config = server.config()
    config.model_config.use_mla = False
    assert not KvfabricConnector.requires_piecewise_for_cudagraph({})
    assert KvfabricConnector.get_required_kvcache_layout(config) == "LBHNC"


def test_a_key_among_the_settings_is_refused_and_an_unknown_name_is_logged():
    with pytest.raises(kvfabric.ArgumentError, match="give the key as KVFABRIC_KEY"):
        _settings.Settings.read({"key": "0123456789abcdef"})
    with patch.object(_settings, "logger") as logger:
        assert _settings.Settings.read({"load_timout": 5, "lease": 7}).lease == 7
    assert logger.warning_once.call_args.args[1] == "load_timout"


@pytest.mark.skipif(vllm.__version__.startswith("0.31."), reason="it lacks what an unknown version must have")
def test_an_unknown_vllm_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    _versions.check()
    monkeypatch.delattr(ubatching, "dbo_enabled")
    with pytest.raises(kvfabric.ArgumentError, match=r"0.99.0 lacks vllm.v1.worker.ubatching.dbo_enabled; use"):
        kvfabric.vllm.__getattr__("KvfabricConnector")
