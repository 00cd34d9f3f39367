"""The storage plug-in."""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models import LLAMA, random_text, save_model
from servers import answer, eventually, running
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolTransfer
from sglang_servers import Server, path_with_plugin
from stores import running_store

import kvfabric
from kvfabric.sglang.storage import KvfabricStorage

PLUG_IN = {
    "backend_name": "kvfabric",
    "module_path": "kvfabric.sglang.storage",
    "class_name": "KvfabricStorage",
    "interface_v1": 1,
}


def test_a_later_turn_loads_what_the_server_has_forgotten(tmp_path):
    model = save_model(tmp_path / "model", "llama", LLAMA)
    environment = {"PYTHONPATH": path_with_plugin(Path(__file__).with_name("host_copies.py"), tmp_path)}
    # SGLang builds its hash of pages with ninja, against the headers of libssl-dev.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with running_store() as store:
        flags = ["--page-size", "16", "--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"]
        flags += ["--hicache-storage-prefetch-policy", "wait_complete"]
        flags += ["--hicache-storage-backend-extra-config", json.dumps(PLUG_IN | {"store": store.address})]
        with running(Server(None, *flags, model=model, environment=environment)) as (server,):

            def forget():
                eventually(lambda: server.start("/flush_cache", {"all": True}).getresponse().status == 200)

            prompt = random_text(0, 500)
            prompt += server.tokens(prompt, tokens=40) + random_text(1, 30)
            eventually(lambda: store.metric("memory_entries") >= 33)
            forget()
            loaded = answer(server.generate(prompt))
            assert loaded["meta_info"]["cached_tokens"] == 33 * 16
            assert answer(server.generate(prompt, cache_salt="other"))["meta_info"]["cached_tokens"] == 0

            store.process.send_signal(signal.SIGKILL)
            forget()
            computed = answer(server.generate(prompt))
            assert (computed["output_ids"], computed["meta_info"]["cached_tokens"]) == (loaded["output_ids"], 0)


class Pool:
    """Pages of one slot each, in two pieces."""

    page_size, size = 1, 8

    def __init__(self, seed):
        self.memory = torch.rand(2, self.size, 10, generator=torch.Generator().manual_seed(seed))

    def get_page_buffer_meta(self, indices):
        return [[piece[index].data_ptr() for piece in self.memory] for index in indices], [[40, 40]] * len(indices)


def plug_in(store, /, seed=0, rank=0, **extra):
    config = HiCacheStorageConfig(rank, 2, 0, 1, 0, 1, False, False, True, "model")
    config.extra_config = PLUG_IN | {"store": store.address} | extra
    storage = KvfabricStorage(config, {})
    storage.register_mem_pool_host(Pool(seed))
    storage.register_mem_host_pool_v2(Pool(seed + 1), "mamba")
    return storage


def test_a_hybrid_resumes_only_where_its_state_is_and_only_on_the_same_rank():
    keys = list("abcde")

    def state(key, slot):
        return [PoolTransfer("mamba", torch.tensor([slot]), keys=[key], hit_policy=PoolHitPolicy.TRAILING_PAGES)]

    with running_store() as store:
        saver, reader = plug_in(store), plug_in(store, seed=5)
        assert saver.batch_set_v1(keys[:4], torch.arange(4)) == [True] * 4
        for key, slot in [("a", 0), ("c", 1), ("e", 2)]:
            assert saver.batch_set_v2(state(key, slot)) == {"mamba": [True]}

        hit = reader.batch_exists_v2(keys, state("unknown", 0))
        assert (hit.kv_hit_pages, hit.restorable_prefix_pages) == (3, [1, 3])
        assert reader.batch_get_v2(state("c", 7)) == {"mamba": [True]}
        assert torch.equal(reader.registered_pools["mamba"].memory[:, 7], saver.registered_pools["mamba"].memory[:, 1])
        assert reader.batch_get_v1(keys, torch.arange(5)) == [False] * 5
        assert plug_in(store, rank=1).batch_exists(keys) == plug_in(store, weights="2").batch_exists(keys) == 0
        reader.clear()
        assert (reader.batch_exists(keys), saver.batch_exists(keys)) == (0, 4)


def test_settings_that_cannot_work_name_the_cure():
    for extra, cause in [({"store": None}, "name the stores"), ({"interface_v1": 0}, "interface_v1")]:
        with pytest.raises(kvfabric.ArgumentError, match=cause):
            plug_in(SimpleNamespace(address="localhost"), **extra)
