"""The control port and the description, on connectors with no server around them."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace as Fake
from unittest.mock import patch

import pytest
import torch
from control import call, free_ports, probe
from ranks import Server, attention
from servers import eventually
from test_gpu_layouts import FULL, OURS, THEIRS, TOKENS, hand_off, hybrid, name
from vllm.config import KVEventsConfig

import kvfabric
from kvfabric.vllm import _bootstrap, _control, _data_parallel, _events, _params, _receiver, _settings, _timing
from kvfabric.vllm._messages import Blocks, Bootstrap, Source


def server(ranks=1, **more):
    return Server([(FULL, {name(number): attention(4 // ranks) for number in range(2)})], ranks, **more)


def addresses(description):
    return {address for rank in description["ranks"] for address in rank}


def peers_of(engine):
    return engine.connectors[0].worker.caches[0].peers


@pytest.mark.parametrize("lane", ["shm", "tcp", "quic"])
def test_a_probe_moves_its_bytes_and_touches_no_kv(lane):
    with server(settings={"lane": lane}) as prefill, server(2, settings={"lane": lane}) as decode:
        tensors = [tensor for rank in prefill.tensors + decode.tensors for tensor in rank.values()]
        before = [tensor.clone() for tensor in tensors]
        status, answer = probe(prefill.describe(), decode.describe(), 1 << 40)
        assert status == 200, answer
        assert {link["to"] for link in answer["links"]} == addresses(decode.describe())
        assert all(link["lane"] == lane and link["wait"] > 0 and link["per_token"] > 0 for link in answer["links"])
        assert sum(rail.sent_nbytes for peer in peers_of(prefill).probed for rail in peer.rails) == 2 << 20
        assert all(map(torch.equal, tensors, before))


def test_the_estimate_learns_a_slow_link_from_a_probe():
    with server(settings={"lane": "tcp", "link_gbps": 0.05}) as prefill, server() as decode:
        described = prefill.describe()
        (guessed,) = probe(described, decode.describe(), 0)[1]["links"]
        (measured,) = probe(described, decode.describe())[1]["links"]
    # A busy machine can only make the link slower still.
    assert described["token_bytes"] / measured["per_token"] < 2 * 0.05e9 / 8
    assert guessed["to"] == measured["to"]


@pytest.mark.parametrize("probe_is_first", [True, False])
def test_probes_and_hand_offs_share_a_session_whose_link_is_reported(probe_is_first):
    with server() as prefill, server() as decode:
        assert probe_is_first or hand_off(prefill, decode)
        assert probe(prefill.describe(), decode.describe(), 1000)[0] == 200
        prefill.connectors[0].build_connector_worker_meta()
        assert hand_off(prefill, decode)
        (links,) = prefill.connectors[0].build_connector_worker_meta().links.values()
        assert set(links) == addresses(decode.describe())
        (peer,) = peers_of(prefill).receivers()
        handed_off = (1 if probe_is_first else 2) * TOKENS * prefill.describe()["token_bytes"]
        assert sum(rail.sent_nbytes for rail in peer.rails) == 1000 + handed_off
        assert len(peers_of(decode).down) == 1


def test_a_hybrids_first_rank_probes_only_the_ranks_that_it_sends_to():
    with hybrid(2) as prefill, hybrid(2) as decode:
        (link,) = probe(prefill.describe(), decode.describe())[1]["links"]
        assert link["to"] == decode.describe()["ranks"][0][0]
        assert prefill.connectors[1].control_server is None


def test_both_sides_may_listen_everywhere_and_advertise_a_host(monkeypatch):
    monkeypatch.setenv("KVFABRIC_KEY", "a key of sixteen bytes or more")
    settings = {"host": "0.0.0.0", "advertise": "127.0.0.2"}
    with server(settings=settings) as prefill, server(settings=settings) as decode:
        described = prefill.describe()
        assert described["control"].startswith("127.0.0.2:")
        (link,) = probe(described, decode.describe())[1]["links"]
        assert {link["to"]} == addresses(decode.describe())
        eventually(lambda: call(described["control"], "GET", "/query")[0] == 200)


def test_an_engine_says_that_it_sleeps_and_probes_again_when_it_wakes():
    with server() as prefill, server() as decode:
        before = prefill.describe()
        assert probe(before, decode.describe())[0] == 200
        prefill.connectors[0].unregister_kv_caches()
        assert probe(before, decode.describe()) == (503, {"error": "the engine is asleep"})
        decode.connectors[0].unregister_kv_caches()
        for engine in (prefill, decode):
            with engine.as_rank(0):
                engine.connectors[0].restore_kv_caches()
        after = prefill.describe()
        assert after["control"] == before["control"] and probe(after, decode.describe())[0] == 200
        eventually(lambda: call(after["control"], "GET", "/query")[1]["0"]["kvfabric"]["ranks"] == after["ranks"])


def test_a_probe_that_fails_names_the_cause(monkeypatch):
    with server() as prefill, server(settings={"model": "another"}) as other, server() as decode:
        described = prefill.describe()
        status, answer = probe(described, other.describe())
        assert status == 502 and "another" in answer["error"]

        kv_address = decode.tensors[0][name(0)].data_ptr()
        status, answer = probe(
            described, decode.describe() | {"probe": dict.fromkeys(decode.describe()["probe"], kv_address)}, 64
        )
        assert status == 502 and "no one segment of its regions" in answer["error"]

        monkeypatch.setattr(_control, "ANSWER_SECONDS", 0.2)
        with socket.socket(type=socket.SOCK_DGRAM) as silent:
            silent.bind(("127.0.0.1", 0))
            status, answer = probe(described, decode.describe() | {"ranks": [[f"127.0.0.1:{silent.getsockname()[1]}"]]})
        assert status == 504 and "UDP ports" in answer["error"]


def test_bad_requests_are_refused_with_the_cause(monkeypatch):
    with server() as prefill, server() as decode:
        control = prefill.describe()["control"]
        good = {"ranks": decode.describe()["ranks"], "probe": decode.describe()["probe"], "bytes": 1}
        for body, expected, cause in [
            (b"{", 400, "not JSON"),
            (b"[" * 100_000, 400, "not JSON"),
            (b" " * (_control.MAX_BODY_BYTES + 1), 413, "more than"),
            ([], 400, "must be an object"),
            (good | {"ranks": [["localhost:1"]]}, 400, "IP addresses"),
            (good | {"ranks": [["127.0.0.1:none"]]}, 400, "127.0.0.1:none"),
            (good | {"probe": None}, 400, "upgrade"),
            (good | {"probe": {"127.0.0.1:1": 1}}, 400, "describe the decode engine again"),
            (good | {"bytes": -1}, 400, "whole number"),
        ]:
            status, answer = call(control, "POST", "/probe", body)
            assert status == expected and cause in answer["error"], answer
        assert call(control, "PUT", "/ranks", [], {"Authorization": "Bearer guess"})[0] == 404
        assert call(control, "POST", "/probe", good)[0] == 200
        monkeypatch.setattr(_control, "MAX_PROBES", 0)
        assert call(control, "POST", "/probe", good)[0] == 429


def test_stalled_and_surplus_connections_are_closed(monkeypatch):
    with server(settings={"control_port": (port := free_ports(1))}) as prefill, ExitStack() as opened:

        def connect():
            return opened.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))

        monkeypatch.setattr(_control, "CONNECTION_SECONDS", 0.2)
        stalled = connect()
        stalled.sendall(b"POST /probe HTTP/1.1\r\n")
        assert stalled.recv(1) == b""

        monkeypatch.setattr(_control, "CONNECTION_SECONDS", 3600)
        monkeypatch.setattr(_control, "MAX_CONNECTIONS", 0)
        assert connect().recv(1) == b""
        monkeypatch.undo()
        assert call(prefill.describe()["control"], "GET", "/")[0] == 404


def test_the_control_port_comes_from_the_first_of_three_places(monkeypatch):
    monkeypatch.setenv("VLLM_MOONCAKE_BOOTSTRAP_PORT", "3")
    assert _settings.Settings.read({}).control_port == 3
    monkeypatch.setenv("KVFABRIC_CONTROL_PORT", "2")
    assert _settings.Settings.read({}).control_port == 2
    assert _settings.Settings.read({"control_port": 1}).control_port == 1


def test_the_other_key_stays_out_of_the_log_and_each_worker_advertises_its_own_tcp_port():
    with pytest.raises(kvfabric.ArgumentError, match="as KVFABRIC_OTHER_KEY, or as other_key_file"):
        _settings.Settings.read({"other_key": "0123456789abcdef"})
    third = _settings.Settings.read({"tcp_port": 7800, "advertise_tcp_port": 30800}).for_worker(2)
    assert third.network == {"tcp_port": 7802, "advertise_tcp_port": 30802}


def test_a_server_behind_a_port_map_names_its_outer_ports():
    with socket.create_server(("127.0.0.1", 0)) as free:
        inner = free.getsockname()[1]
    outer = {"advertise_port": 30700, "advertise_control_port": 30998}
    with server(settings={"port": inner, "control_port": inner} | outer) as prefill:
        described = prefill.describe()
        assert (addresses(described), described["control"]) == ({"127.0.0.1:30700"}, "127.0.0.1:30998")
    with pytest.raises(kvfabric.ArgumentError, match="advertise_port needs a fixed port"):
        _settings.Settings.read(outer)


def test_a_port_in_use_stops_a_prefill_server_and_a_decode_server_opens_none():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = {"control_port": taken.getsockname()[1]}
        with pytest.raises(kvfabric.ArgumentError, match="another control_port"), server(settings=settings):
            pass
        with server(settings=settings, role="kv_consumer") as decode:
            assert decode.describe()["control"] is None


def data_parallel(rank, local_rank, size=4, local_size=2, **more):
    names = ["index", "rank_local", "size", "size_local", *more]
    values = [rank, local_rank, size, local_size, *more.values()]
    return {f"data_parallel_{name}": value for name, value in zip(names, values, strict=True)}


@pytest.mark.parametrize(
    ("parallel", "noted", "first", "size", "port_offset", "listed"),
    [
        (data_parallel(3, 1), None, 0, 4, 3, ["2", "3"]),
        (data_parallel(3, 1, hybrid_lb=True), None, 2, 2, 1, ["0", "1"]),
        (data_parallel(3, 0, local_size=1, external_lb=True), None, 3, 1, 0, ["0"]),
        # vLLM tells each engine of a model without experts that it is alone.
        (data_parallel(3, 1, size=1, local_size=1, hybrid_lb=True), [4, 2], 2, 2, 1, ["0", "1"]),
    ],
)
def test_an_engine_knows_its_place_under_each_kind_of_load_balancing(parallel, noted, first, size, port_offset, listed):
    port = free_ports(4)
    settings = {"control_port": port} | ({_data_parallel.SIZES: noted} if noted else {})
    with server(parallel=parallel, settings=settings, engine_id="engine_dp3") as engine:
        described = engine.describe()
        assert (described["dp_rank"], described["dp_first"], described["dp_size"]) == (3, first, size)
        assert described["control"] == f"127.0.0.1:{port + port_offset}"
        eventually(lambda: call(described["control"], "GET", "/query")[0] == 200)
        assert list(call(described["control"], "GET", "/query")[1]) == listed


@pytest.mark.parametrize(
    ("events", "port"),
    [
        ({"enable_kv_cache_events": True}, 5559),
        ({"enable_kv_cache_events": True, "endpoint": "tcp://[::]:6000"}, 6002),
        ({"enable_kv_cache_events": True, "endpoint": "tcp://collector:5557"}, None),
        ({"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}, None),
        ({"enable_kv_cache_events": True, "endpoint": "ipc://events"}, None),
        ({"enable_kv_cache_events": True, "publisher": "null"}, None),
        ({}, None),
    ],
)
def test_the_port_of_kv_events_is_told_only_if_vllm_binds_it(events, port):
    config = Fake(kv_events_config=KVEventsConfig(**events), parallel_config=Fake(data_parallel_index=2))
    assert _events.port(config) == port


def test_decoding_is_timed_from_the_first_token_and_not_from_the_first_step():
    def request(id, params):
        return Fake(request_id=id, kv_transfer_params=params, num_output_tokens=0)

    timed = request("timed", {"kvfabric": {"timed": True}})
    other = request("other", None)
    timing = _timing.Timing()
    with patch.object(_timing, "time") as clock:
        timing.add(timed)
        timing.add(other)
        for now, (new, tokens) in enumerate([([], 0), (["timed", "other"], 0), ([], 0), ([], 1), ([], 2)]):
            clock.monotonic.return_value = now
            timed.num_output_tokens = tokens
            timing.look(Fake(scheduled_new_reqs=[Fake(req_id=id) for id in new]))
        clock.monotonic.return_value = 10
        assert (timing.finish(timed), timing.finish(other)) == (7, None)
    assert not any(vars(timing).values())


def load_by_look_up(prefill, decode, port, engine_id):
    offered = prefill.offer({0: Blocks(OURS, 0, TOKENS)}, TOKENS)
    decode.load(Source(offered.id, (), TOKENS, Bootstrap("127.0.0.1", port, engine_id)), {0: Blocks(THEIRS, 0, TOKENS)})
    prefill.end_step()
    return decode.wait_until_loaded()


def test_decode_finds_a_prefill_engine_that_restarted_under_the_id_that_llm_d_remembers(monkeypatch):
    monkeypatch.setattr(_receiver, "FRESH_SECONDS", 0)
    port = free_ports(1)
    with server(2) as decode:
        for engine_id in ("first", "second"):
            with server(settings={"control_port": port}, engine_id=engine_id) as prefill:
                control = prefill.describe()["control"]
                eventually(lambda control=control: call(control, "GET", "/query")[0] == 200)
                assert load_by_look_up(prefill, decode, port, "first")


def test_a_look_up_that_gets_no_answer_fails_its_load_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(_bootstrap, "TIMEOUT_SECONDS", 3600)
    with server() as prefill, server() as decode, patch.object(_receiver, "logger") as logger:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            port = silent.getsockname()[1]
            decode.load(Source("id", (), TOKENS, Bootstrap("127.0.0.1", port, "engine")), {0: Blocks([3], 0, 16)})
            assert hand_off(prefill, decode)
        decode.results = {}
        assert not decode.wait_until_loaded()
        assert f"not found at 127.0.0.1:{port}" in str(logger.warning.call_args.args[-1])


def test_a_lease_is_renewed_by_a_decode_server_that_looks_the_ranks_up():
    with server(settings={"control_port": (port := free_ports(1))}) as prefill, server() as decode:
        prefill.describe()
        source = Source("queued", (), TOKENS, Bootstrap("127.0.0.1", port, "engine"))
        with patch.object(kvfabric.Peer, "renew") as renew:
            eventually(lambda: decode.connectors[0].worker.receiver.renew(source) or renew.called)
        renew.assert_called_with("queued")


@pytest.mark.parametrize(
    "wrong",
    [
        {"transfer_id": 7},
        {"remote_engine_id": None},
        {"remote_bootstrap_addr": "file:///query"},
        {"remote_bootstrap_addr": "http://127.0.0.1"},
        {"remote_bootstrap_addr": "http://127.0.0.1:99999"},
    ],
)
def test_unusable_params_of_mooncakes_protocol_are_refused(wrong):
    params = {"do_remote_prefill": True, "transfer_id": "t", "remote_engine_id": "e"}
    params["remote_bootstrap_addr"] = "http://[::1]:8998"
    assert _params.source(Fake(kv_transfer_params=params), 0).bootstrap == Bootstrap("::1", 8998, "e")
    with pytest.raises(ValueError, match="remote_bootstrap_addr|Port"):
        _params.source(Fake(kv_transfer_params=params | wrong), 0)


def test_under_mooncakes_protocol_both_sides_give_a_lists_further_prompts_the_same_id():
    offer = Fake(kv_transfer_params={"do_remote_decode": True, "transfer_id": "t"})
    assert _params.to_offer(offer) == {"id": "t", "siblings": True}
    params = {"do_remote_prefill": True, "transfer_id": "t", "remote_bootstrap_addr": "http://prefill:8998"}
    assert _params.source(Fake(kv_transfer_params=params | {"remote_engine_id": "e"}), 2).id == _params.handoff_id(
        "t", 2
    )
    assert _params.source(Fake(kv_transfer_params=params | {"remote_engine_id": "e_dp1"}), 2) is None


def test_the_data_parallel_sizes_are_noted_only_in_our_settings_within_a_multi_connector():
    children = [{"kv_connector": "ExampleConnector"}, {"kv_connector": "KvfabricConnector"}]
    multi = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    (settings,) = _data_parallel.our_settings(multi)
    assert settings is children[1]["kv_connector_extra_config"] and children[0] == {"kv_connector": "ExampleConnector"}
