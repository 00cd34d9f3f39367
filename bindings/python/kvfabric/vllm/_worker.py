"""The connector's half in one of vLLM's workers, from the registration of its cache until that is gone."""

from dataclasses import replace
from typing import Any

from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tensor_model_parallel_rank
from vllm.logger import init_logger

from ._caches import register
from ._groups import Group
from ._messages import News, Orders, Rank
from ._planes import Place
from ._receiver import Ended, Receiver
from ._sender import Sender
from ._settings import Settings
from ._stats import Stats
from ._store_blocks import block_tokens
from ._store_worker import StoreWorker
from ._written import Written

logger = init_logger("vllm.kvfabric")


class Worker:
    def __init__(
        self, config: Any, cache: Any, groups: list[Group], settings: Settings, stats: Stats, tensors: dict[str, Any]
    ) -> None:
        parallel = config.parallel_config
        self.number = worker_number(parallel)
        settings = settings.for_worker(parallel.data_parallel_index * parallel.world_size + self.number)
        self.stats = stats
        self.group_count = len(cache.kv_cache_groups)
        self.is_last_stage = get_pp_group().is_last_rank
        self.caches = register(config, settings, place_of(parallel), groups, tensors)
        # vLLM hears of only the first of several ranks that hold all the same KV, and only a receiver has two caches.
        is_copy = parallel.decode_context_parallel_size == 1 and get_pcp_group().rank_in_group > 0
        sent = self.caches[0] if len(self.caches) == 1 and not is_copy else None
        self.sender = Sender(sent, Written(sent.layers if sent else [], config), settings, stats)
        self.receiver = Receiver(self.caches, settings, stats, cache.needs_kv_cache_zeroing)
        self.store: StoreWorker | None = None
        if settings.store:
            self.store = StoreWorker(self.caches, block_tokens(groups), settings, stats, self.group_count)
        for each in self.caches:
            logger.info("kvfabric has the cache of %d layers at %s", len(each.layers), each.fabric.address)

    def describe(self) -> Rank:
        addresses: list[str | None] = [None] * self.group_count
        for cache in self.caches:
            for paging in cache.pagings:
                addresses[paging.group.index] = cache.fabric.address
        scratch = {str(cache.fabric.address): cache.scratch.address for cache in self.caches if cache.scratch}
        store = self.store.describe() if self.store else None
        return Rank(addresses, sum(cache.token_bytes() for cache in self.caches), scratch, store=store)

    def begin_loads(self, orders: Orders) -> None:
        """An idle engine waits in only one of the two, and only in the store if that has something under way."""
        if self.store:
            self.store.begin(orders)
        self.receiver.begin(orders, may_wait=not (self.store and self.store.is_busy()))

    def collect(self) -> tuple[News, list[Ended]]:
        if not self.is_last_stage:
            # With a draft model, vLLM ends a step's saves only on the stage that has the draft.
            self.sender.end_step()
        for cache in self.caches:
            for lane in cache.peers.look():
                self.stats.count("fallbacks", lane)
        return self.take_news()

    def close(self) -> tuple[News, list[Ended]]:
        """Tells of the hand-offs that this has ended."""
        for cache in self.caches:
            cache.close()
        self.sender.abandon()
        if self.store:
            self.store.abandon()
        return self.take_news()

    def take_news(self) -> tuple[News, list[Ended]]:
        news, ended = self.receiver.collect()
        if self.store:
            of_store, loaded = self.store.collect()
            news = news.aggregate(of_store)
            ended += loaded
        return news.aggregate(self.sender.collect()), ended


def worker_number(parallel: Any) -> int:
    stage = get_pp_group().rank_in_group * parallel.prefill_context_parallel_size + get_pcp_group().rank_in_group
    return int(stage * parallel.tensor_parallel_size + get_tensor_model_parallel_rank())


def place_of(parallel: Any) -> Place:
    place = Place(
        get_tensor_model_parallel_rank(), parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    )
    return replace(place, turn=get_dcp_group().rank_in_group) if parallel.decode_context_parallel_size > 1 else place
