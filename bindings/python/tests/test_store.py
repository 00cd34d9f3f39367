import asyncio
import logging
import socket
import time

import numpy as np
import pytest
from conftest import SHAPE, noise, start
from stores import running_store

import kvfabric

TOKENS = list(range(100, 118))


@pytest.fixture(scope="module")
def address():
    with running_store() as store:
        yield store.address


def test_another_worker_gets_the_whole_blocks_that_were_put(address):
    source, target = noise(), np.zeros(SHAPE, np.float32)
    with start(source) as a, start(target) as b:
        saver, reader = kvfabric.Store(a, address), kvfabric.Store(b, address)
        keys = saver.keys_of_tokens(TOKENS, salt="ours")
        assert (saver.block_tokens, len(keys)) == (4, 4)
        assert saver.put(keys, [5, 1, 7, 2, 0], 18).wait() == source[:, :4].nbytes
        assert saver.put(keys, [5, 1, 7, 2, 0], 18).wait() == 0

        assert reader.look_up(reader.keys_of_tokens(TOKENS)).wait().blocks == 0
        keys = reader.keys_of_tokens([*TOKENS, 1, 2], salt="ours")
        found = asyncio.run(asyncio.wait_for(reader.prefetch(keys), 60))
        assert (found.blocks, found.has("kv")) == (4, [True] * 4 + [False])
        assert found.worth_loading(1000.0, cached_blocks=1) == range(1, 4)
        assert not found.worth_loading(0.0) and found.load_seconds(0, 4) > 0
        assert reader.pin(keys, 60).wait().blocks == 4

        assert reader.get(keys, range(4), 16, cached=4).wait().blocks == 4
        assert np.array_equal(target[:, 1:4], source[:, [1, 7, 2]]) and not target[:, 0].any()
        with pytest.raises(kvfabric.MissError):
            reader.get(keys, range(5), 20).wait()
        loaded = reader.load(keys, range(5), 20, 600.0, cached=12).wait()
        assert loaded.blocks == 4 and loaded.stopped


def test_a_scheduler_finds_a_hybrids_prefix_where_its_state_is(address):
    pages, slots = noise((8, 4, 2, 8)), noise((2, 2, 8), seed=1)
    cache = {
        "attention": kvfabric.Group({"0": {"k": kvfabric.Plane(pages, "BNHD")}}),
        "state": kvfabric.Group({"1": {"ssm": kvfabric.Plane(slots, "SHD")}}),
    }
    with kvfabric.Fabric(cache, model="hybrid") as fabric:
        store = kvfabric.Store(fabric, address)
        keys = store.keys(["a", "ab", "abc"])
        store.put(keys, {"attention": [0, 1, 2], "state": kvfabric.Table([0], tokens=8)}, 12).wait()
        with kvfabric.Store.for_ranks([store.rank], address, model="hybrid", block_tokens=4) as scheduler:
            assert scheduler.look_up(scheduler.keys(["a", "ab", "abc"])).wait().blocks == 2
            with pytest.raises(kvfabric.ArgumentError, match="no pages"):
                scheduler.put(keys, [0], 4)
        assert store.load(keys, {"attention": [4, 5, 6], "state": [1]}, 12, 600.0).wait().blocks == 0
        with start(noise()) as other, pytest.raises(kvfabric.ArgumentError, match="another model"):
            kvfabric.Store(other, address).put(keys, [0], 4)
        store.get(keys, {"attention": [4, 5], "state": [1]}, 8).wait()
        assert np.array_equal(pages[4:6], pages[:2]) and np.array_equal(slots[1], slots[0])


def test_closing_the_fabric_ends_a_call_whose_client_was_dropped(address):
    fabric = start(noise((3, 8, 2, 4, 2, 8192)), lane="tcp", link_gbps=0.001)
    store = kvfabric.Store(fabric, address)
    saving = store.put(store.keys(map(str, range(8))), range(8), 32)
    del store
    fabric.close()
    with pytest.raises(kvfabric.ClosedError):
        saving.wait(0)


def test_a_store_that_is_down_is_a_miss_and_is_logged(caplog):
    with socket.socket(type=socket.SOCK_DGRAM) as silent, start(noise(), peer_timeout=0.3) as fabric:
        silent.bind(("127.0.0.1", 0))
        with caplog.at_level(logging.WARNING, "kvfabric"):
            store = kvfabric.Store(fabric, f"127.0.0.1:{silent.getsockname()[1]}")
            while not store.stores():
                time.sleep(0.01)
            keys = store.keys(["a"])
            assert store.look_up(keys).wait().blocks == 0
            with pytest.raises(kvfabric.MissError, match="no store is up"):
                store.put(keys, [0], 4).wait()
        assert "is down" in caplog.text and not store.stores()[0].up


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fabric, store: kvfabric.Store(fabric, ["a"]), "must be text"),
        (lambda fabric, store: kvfabric.Store(fabric, "a b"), "names no store"),
        (lambda fabric, store: kvfabric.Store(fabric, "a", block_tokens=6), "whole pages"),
        (lambda fabric, store: kvfabric.Store(fabric.add_cache(noise()), "a"), "started with"),
        (lambda fabric, store: store.keys("abc"), "must be a list"),
        (lambda fabric, store: store.keys([7]), "bytes or text"),
        (lambda fabric, store: store.keys_of_tokens([-1]), "token id"),
        (lambda fabric, store: store.look_up([b"a"]), "make them with"),
        (lambda fabric, store: store.get(store.keys(["a"]), [0, 1], 8), "need 2 keys"),
        (lambda fabric, store: store.look_up(store.keys(["a"])).wait().has("typo"), "no group"),
        (lambda fabric, store: kvfabric.Store.for_ranks([0, 1], "a", model="m", block_tokens=4), "own client"),
        (lambda fabric, store: store.pin(store.keys([]), float("nan")), "number of seconds"),
        (lambda fabric, store: store.get(store.keys(["a"]), [8], 4), "page 8"),
    ],
)
def test_bad_arguments_name_the_cause(address, call, cause):
    with start(noise()) as fabric, pytest.raises(kvfabric.ArgumentError, match=cause):
        call(fabric, kvfabric.Store(fabric, address))
