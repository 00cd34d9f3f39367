"""vLLM's calls, passed on to the parts that answer them. vLLM makes one in its scheduler, and one in each worker."""

import time
from dataclasses import asdict, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from . import _background, _events, _groups, _params, _store_setup, _versions
from ._caches import Cache
from ._control import ControlServer, tell_ranks
from ._data_parallel import Engine
from ._graphs import CountedGraphs, runs_prompts_in_full_graphs
from ._loads import Loads
from ._messages import Control, Link, News, Orders, Rank
from ._offers import Offers, Prefill
from ._receiver import Ended
from ._settings import Settings
from ._stats import Metrics, Stats
from ._store_plan import StorePlan
from ._timing import Timing
from ._worker import Worker

logger = init_logger("vllm.kvfabric")
FINISHED_WELL = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
# These lanes copy the cache out, and so neither export nor register its memory.
COPYING_LANES = ("tcp", "quic")


class KvfabricConnector(KVConnectorBase_V1, SupportsHMA):
    """A prefill server offers each prompt's KV while it computes it, and a decode server's ranks gather it.

    It never asks for piecewise CUDA graphs. By vLLM's default, prompts run in those anyway, and only decode steps in
    full ones. Where prompts run in full ones too, those count their layers.
    """

    _cache_hit_source = _versions.hit_source("P2P")

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.settings = Settings.read(self._kv_transfer_config.kv_connector_extra_config)
        self.groups = _groups.read(vllm_config, kv_cache_config)
        # In the scheduler.
        self.ranks: list[Rank] = []
        self.links: dict[str, dict[str, Link]] = {}
        self.control: Control | None = None
        self.timing = Timing()
        self.store: StorePlan | None = None
        # In a worker.
        self.worker: Worker | None = None
        self.graphs: CountedGraphs | None = None
        self.control_server: ControlServer | None = None
        self.tensors: dict[str, Any] = {}
        self.stats = Stats()
        self.news = News()
        self.ended: list[Ended] = []
        self.missing_blocks: set[int] = set()
        if self.settings.store:
            _store_setup.prepare(vllm_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Head-major pages make each head of a page one run, so that unlike ranks move kilobytes at a time."""
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Only vLLM versions that have these flags ask. With EXPORTS_FD, one that has no extensible cache stops."""
        from vllm.config.kv_transfer import KVCacheAccess

        settings = Settings.read(kv_transfer_config.kv_connector_extra_config)
        if settings.value("lane") in COPYING_LANES:
            return KVCacheAccess.IN_PROCESS
        exports = KVCacheAccess.EXPORTS_FD if settings.extensible_cache else KVCacheAccess.LEGACY_IPC
        return KVCacheAccess.REGISTERS | exports

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats().add(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_load_range(self) -> bool:
        return all(group.keeps_every_token for group in self.groups)

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """A load always brings the state, so attention may hit further than the state does. A window may not lag."""
        return all(group.keeps_every_token or group.is_slot for group in self.groups)

    # The scheduler's calls

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.offers = Offers(self._vllm_config, self._kv_cache_config, self.groups, kv_cache_manager)
        self.loads = Loads(self._vllm_config, self.groups, kv_cache_manager)
        if self.settings.store:
            self.store = StorePlan(self._vllm_config, self.groups, kv_cache_manager, self.settings)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Rank]) -> None:
        self.ranks = [metadata[place] for place in sorted(metadata)]
        self.links = {}
        self.control = next((rank.control for rank in self.ranks if rank.control), None)
        if self.control:
            _background.run(tell_ranks(self.control, [rank.addresses for rank in self.ranks]))
        if self.store:
            self.store.connect(self.ranks)

    def on_new_request(self, request: Any) -> None:
        self.offers.add(request)
        self.loads.add(request)
        self.timing.add(request)
        if self.store:
            self.store.add(request, self.loads.is_handed_off(request))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self.loads.wanted(request, num_computed_tokens)
        if tokens == 0 and self.store:
            tokens = self.store.wanted(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        is_stored = self.store and self.store.is_loading(request)
        source = _versions.hit_source("EXTERNAL_UNSPECIFIED") if is_stored else self._cache_hit_source
        return {source: num_external_tokens} if num_external_tokens else {}

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM does not zero these groups' new blocks, which would race with the load."""
        groups = self.store.blocks.groups if self.store and self.store.is_loading(request) else self.groups
        return tuple(group.index for group in groups)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.loads.start(request, blocks, num_external_tokens)
        if self.store:
            self.store.start(request, blocks, num_external_tokens)

    def update_state_after_alloc_for_range(self, request: Any, blocks: Any, load_range: Any) -> None:
        self.loads.start(request, blocks, load_range.num_tokens, load_range.start_token)
        if self.store:
            self.store.start(request, blocks, load_range.num_tokens, load_range.start_token)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        self.timing.look(scheduler_output)
        orders = self.loads.plan(scheduler_output)
        self.offers.plan(scheduler_output, orders)
        if self.store:
            self.store.plan(scheduler_output, orders)
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if news := connector_output.kv_connector_worker_meta:
            self.offers.hear(news)
            self.loads.hear(news)
            self.links |= news.links
            if self.store:
                self.store.hear(news)

    def has_pending_block_frees(self) -> bool:
        return bool(self.store and self.store.frees_blocks_soon()) or self.offers.frees_blocks_soon()

    def has_pending_push_work(self) -> bool:
        is_storing = self.store and self.store.is_busy()
        return bool(self.offers.held or self.offers.withdrawn or self.loads.under_way or is_storing)

    def reset_cache(self) -> bool | None:
        """vLLM calls it when the weights may have changed."""
        if self.store:
            self.store.forget()
        return True if self.store else None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """It never delays the free, since an offer and a save each have their own hold on their blocks."""
        self.loads.finish(request)
        if self.store:
            self.store.finish(request)
        params: dict[str, Any] = {}
        if prefill := self.offers.finish(request, request.status in FINISHED_WELL):
            params = self.params_for_decode(prefill, block_ids)
        elif (_params.ours(request) or {}).get("describe"):
            params = {"kvfabric": self.describe()}
        if (seconds := self.timing.finish(request)) is not None:
            params.setdefault("kvfabric", {})["decode_seconds"] = seconds
        return False, params or None

    def params_for_decode(self, prefill: Prefill, block_ids: Any) -> dict[str, Any]:
        offered = {"id": prefill.family.id, "tokens": prefill.end, "prefill_seconds": time.monotonic() - prefill.began}
        if media := _params.media(prefill.request):
            offered["media"] = media
        address = next(address for rank in self.ranks for address in rank.addresses if address)
        host, _, port = address.rpartition(":")
        # Proxies that were written for the NIXL connector look for all but the last.
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": list(block_ids),
            "remote_engine_id": self._kv_transfer_config.engine_id,
            "remote_request_id": prefill.request.request_id,
            "remote_host": host,
            "remote_port": int(port),
            "remote_num_tokens": prefill.end,
            "tp_size": self._vllm_config.parallel_config.tensor_parallel_size,
            "kvfabric": self.describe() | offered,
        }

    def describe(self) -> dict[str, Any]:
        """What a receiver needs to reach this server, and a router to place requests on it."""
        blocks_per_token = sum(1 / group.span for group in self.groups if not group.is_slot)
        pool_tokens = self._kv_cache_config.num_blocks / (blocks_per_token or 1 / self.groups[0].span)
        engine = Engine.of(self._vllm_config)
        return {
            "version": _params.VERSION,
            "ranks": [rank.addresses for rank in self.ranks],
            "siblings": self.offers.offers_every_prompt,
            "token_bytes": sum(rank.token_bytes for rank in self.ranks),
            "layers": sum(len(group.specs) for group in self.groups),
            "pool_tokens": round(pool_tokens),
            "chunk_tokens": self._vllm_config.scheduler_config.max_num_batched_tokens,
            "links": [{"to": to} | asdict(link) for links in self.links.values() for to, link in links.items()],
            "dp_rank": engine.rank,
            "dp_first": engine.served.start,
            "dp_size": len(engine.served),
            "kv_events": _events.port(self._vllm_config),
            "control": self.control.address if self.control else None,
            "probe": {address: place for rank in self.ranks for address, place in rank.scratch.items()},
        } | ({"store": stores} if self.store and (stores := self.store.describe()) else {})

    # A worker's calls

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.unregister_kv_caches()
        self.tensors = kv_caches
        self.restore_kv_caches()

    def unregister_kv_caches(self) -> None:
        """Before sleep, which takes the cache's memory away."""
        if self.worker:
            self.keep(*self.worker.close())
            self.worker = None

    def restore_kv_caches(self) -> None:
        if self.worker or not self.tensors:
            return
        settings = self.settings
        sleeps_unseen = self._vllm_config.model_config.enable_sleep_mode and not _versions.tells_of_sleep(
            KVConnectorBase_V1
        )
        if sleeps_unseen and settings.value("lane") not in COPYING_LANES:
            lane = "quic" if str(settings.value("require_encryption")).lower() == "true" else "tcp"
            logger.warning("KV goes over %s, as this vLLM would move registered memory in sleep without a word", lane)
            settings = replace(settings, network=settings.network | {"lane": lane})
        self.worker = Worker(self._vllm_config, self._kv_cache_config, self.groups, settings, self.stats, self.tensors)
        if (
            self._kv_transfer_config.is_kv_producer
            and settings.layerwise
            and runs_prompts_in_full_graphs(self._vllm_config)
        ):
            self.graphs = self.worker.sender.graphs = self.graphs or CountedGraphs()
        if self.worker.number == 0 and self._kv_transfer_config.is_kv_producer and not self.control_server:
            self.control_server = ControlServer(self.settings, Engine.of(self._vllm_config), self.cache_to_probe_from)

    def cache_to_probe_from(self) -> Cache | None:
        """The control port asks from its own thread, at any time."""
        worker = self.worker
        return worker.caches[0] if worker else None

    def get_handshake_metadata(self) -> Rank | None:
        control = self.control_server.control if self.control_server else None
        return replace(self.worker.describe(), control=control) if self.worker else None

    def has_connector_metadata(self) -> bool:
        """Only then does vLLM make its calls around attention, which a graph that counts needs during its capture."""
        return bool(super().has_connector_metadata() or (self.graphs and self.graphs.is_capturing()))

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker:
            self.worker.sender.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        orders = self._get_connector_metadata()
        if self.worker:
            self.worker.begin_loads(orders)
            return
        # Asleep. An offer that a request left behind runs out its lease.
        self.news.loads_ended.update(load.ticket for load in orders.loads)
        self.ended += [Ended(load.request, whole=False) for load in orders.loads if load.request]
        self.news.store_ended.update(call.ticket for call in orders.store_loads + orders.store_saves)
        self.ended += [Ended(load.request, whole=False) for load in orders.store_loads]

    def wait_for_layer_load(self, layer_name: str) -> None:
        """There is nothing to wait for, since a request runs only once all its layers have landed."""
        if self.worker:
            self.worker.sender.attention_begins(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object) -> None:
        if self.worker:
            self.worker.sender.attention_ends(layer_name)

    def finish_forward(self) -> None:
        """vLLM's newer model runner calls it as soon as it has launched the graph."""
        if self.worker:
            self.worker.sender.end_forward()

    def wait_for_save(self) -> None:
        if self.worker:
            self.worker.sender.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self.worker:
            self.keep(*self.worker.collect())
        ended = self.ended
        self.ended = []
        failed = {load.request for load in ended if not load.whole}
        return KVConnectorTransferResults(finished_recving={load.request for load in ended}, failed_recving=failed)

    def keep(self, news: News, ended: list[Ended]) -> None:
        """vLLM may poll several times before it takes the news."""
        self.news = self.news.aggregate(news)
        self.ended += ended
        self.missing_blocks.update(block for load in ended for block in load.missing_blocks)

    def get_block_ids_with_load_errors(self) -> set[int]:
        missing = self.missing_blocks
        self.missing_blocks = set()
        return missing

    def build_connector_worker_meta(self) -> News | None:
        news = self.news
        self.news = News()
        return None if news == self.news else news

    def get_kv_connector_stats(self) -> Stats | None:
        return self.stats.take()

    def shutdown(self) -> None:
        if self.store:
            self.store.close()
        if self.control_server:
            self.control_server.close()
            self.control_server = None
        self.unregister_kv_caches()
