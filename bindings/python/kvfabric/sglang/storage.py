"""SGLang's storage plug-in, which keeps the pages of its hierarchical cache in stores. See docs/sglang.md."""

import logging
import secrets
from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from .._serving import OF_THE_FABRIC
from ..errors import ArgumentError
from ._host_pool import HostPool

logger = logging.getLogger("sglang.kvfabric")


class KvfabricStorage(HiCacheStorage):
    """SGLang calls it on threads of its own, so each call may wait. A store that fails is a miss."""

    # Each rank's pages have keys of their own, unless SGLang says that all ranks have the same.
    rank_keyed_mha_drafts = True

    def __init__(self, config: Any, _: object = None) -> None:
        extra = config.extra_config or {}
        if not isinstance(extra.get("store"), str):
            raise ArgumentError('name the stores in --hicache-storage-backend-extra-config, as "store": "HOST:PORT"')
        if not extra.get("interface_v1"):
            raise ArgumentError('add "interface_v1": 1 to --hicache-storage-backend-extra-config')
        if config.unified_suffixes is not None or config.unified_pool_plans is not None or config.should_split_heads:
            raise ArgumentError("the kvfabric store keeps each rank's pages whole; leave out the unified key scheme")
        if config.kv_sharded_store:
            raise ArgumentError("the kvfabric store cannot serve ranks that share out a request's pages between them")
        self.config = config
        self.stores: str = extra["store"]
        # SGLang's name has the KV dtype and the pools' format in it.
        self.model = f"{config.model_name} {extra.get('weights', '')}"
        self.network = {name: extra[name] for name in OF_THE_FABRIC if name in extra}
        self.pools: dict[str, HostPool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        if name not in self.pools:
            self.pools[name] = HostPool(host_pool, self.name_of(name, host_pool), self.stores, self.network)

    def name_of(self, pool_name: str, pool: Any) -> str:
        """Each fact that two servers must share for one to use the other's pages."""
        config = self.config
        is_draft = pool_name in (PoolName.DRAFT, PoolName.DRAFT_SWA)
        # These are the pools that SGLang has every rank write, also where only one writes the KV.
        is_sharded = pool_name == PoolName.MAMBA or (is_draft and isinstance(pool, MHATokenToKVPoolHost))
        is_shared = config.is_rank_replicated and not is_sharded
        ranks = {
            "tensor": (0, 1) if is_shared else (config.tp_rank, config.tp_size),
            "stage": (config.pp_rank, config.pp_size),
            "context": (config.attn_cp_rank, config.attn_cp_size),
            "turn": (config.dcp_rank, config.dcp_size),
        }
        return f"SGLang: {self.model}, {pool_name} {getattr(pool, 'layout', '')} {pool.page_size} {ranks}"

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return [*self.pools[PoolName.KV].has(keys), False].index(False)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: object = None) -> Any:
        pages = self.batch_exists(keys)
        hits = {str(PoolName.KV): pages} if pages else {}
        restorable = set(range(1, pages + 1))
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS or not pages:
                continue
            ends = ends_of_hits(self.pools[transfer.name].has(keys[:pages]), transfer)
            if ends:
                hits[transfer.name] = max(ends)
            restorable &= ends
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self.pools[PoolName.KV].get(keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self.pools[PoolName.KV].put(keys, host_indices)

    def batch_get_v2(self, transfers: list[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return {each.name: self.pools[each.name].get(each.keys or [], each.host_indices) for each in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return {each.name: self.pools[each.name].put(each.keys or [], each.host_indices) for each in transfers}

    def clear(self) -> None:
        """Other servers may still need what the stores have, so this one turns to keys that nobody has used."""
        salt = secrets.token_hex(16)
        for pool in self.pools.values():
            pool.salt = salt
        logger.warning("As its storage was cleared, this server shares no pages with others until it restarts")

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def refuse_copies(self, *_: object, **__: object) -> NoReturn:
        """SGLang demands these methods, and calls them only without `interface_v1`."""
        raise ArgumentError("the kvfabric store moves pages only by their place in a host pool")

    get = set = batch_get = batch_set = refuse_copies


def ends_of_hits(held: list[bool], transfer: Any) -> set[int]:
    """The prefixes, in pages, that a pool can restore. A window or a state needs only their last pages."""
    needs_all = transfer.hit_policy == PoolHitPolicy.ALL_PAGES
    needed = len(held) if needs_all else max(1, len(transfer.keys or ()))
    ends = set()
    run = 0
    for end, is_held in enumerate(held, start=1):
        run = run + 1 if is_held else 0
        if run >= min(needed, end):
            ends.add(end)
    return ends
