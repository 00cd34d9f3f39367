"""A connector for each rank of a server, in this process, over tensors that vLLM lays out as it does on a GPU."""

import itertools
from dataclasses import dataclass, field
from types import SimpleNamespace as Fake
from unittest.mock import patch

import torch
from servers import eventually
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.layers.attention import Attention
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvfabric.vllm import KvfabricConnector, _worker
from kvfabric.vllm._messages import Chunk, Load, Note, Orders, Source

IS_OLD = hasattr(specs, "KVCacheGroupSpec")
BLOCKS = 12
TICKETS = itertools.count()


def attention(heads, size=16, dtype=torch.bfloat16, block_size=16, **more):
    kind = specs.FullAttentionSpec if IS_OLD else specs.AttentionSpec
    return kind(block_size=block_size, num_kv_heads=heads, head_size=size, dtype=dtype, **more)


def latent(size, dtype=torch.bfloat16, block_size=16, **more):
    return specs.MLAAttentionSpec(
        block_size=block_size, num_kv_heads=1, head_size=size, dtype=dtype, max_tp_shards=1, **more
    )


def group_of(layers, manager):
    block_size = next(iter(layers.values())).block_size
    if IS_OLD:
        return specs.KVCacheGroupSpec(list(layers), specs.UniformTypeKVCacheSpecs(block_size, layers))
    kind = getattr(managers, manager)
    return specs.KVCacheGroup(layers, specs.ManagerConfig(kind, kind.Params()), block_size, manager.startswith("Full"))


class Backend:
    __module__ = "vllm.v1.attention.backends.flash_attn"
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name():
        return "FLASH_ATTN"


def module_for(name):
    if not name.endswith(".attn"):
        return Fake(get_attn_backend=lambda: Backend, norm=Fake(n_groups=1))
    module = Attention.__new__(Attention)
    module.__dict__ |= {"attn_backend": Backend, "kv_sharing_target_layer_name": None, "sliding_window": None}
    return module


@dataclass
class Server:
    """`groups` has each group's manager and its layers' specs."""

    groups: list
    ranks: int = 1
    turns: int = 1
    layout: str = "LBHNC"
    kernel_block: int | None = None
    draft: str | None = None
    is_last_stage: bool = True
    head_counts: dict = field(default_factory=dict)
    zeroes: bool = False
    settles_states_late: bool = False
    settings: dict = field(default_factory=dict)
    role: str = "kv_both"
    engine_id: str = "engine"
    parallel: dict = field(default_factory=dict)
    """What differs from the usual parallel config."""

    def __enter__(self):
        self.tensors = [self.allocate() for _ in range(self.ranks)]
        self.connectors = [self.connect(rank) for rank in range(self.ranks)]
        return self

    def __exit__(self, *_):
        for connector in self.connectors:
            connector.shutdown()

    def allocate(self):
        """Every byte is random, so that nothing passes for having been zero already."""
        layout = KVCacheLayout[self.layout]
        layers = {name: spec for _, group in self.groups for name, spec in group.items()}
        block_bytes = sum(spec.page_size_bytes for spec in layers.values())
        raw = torch.randint(1, 100, (BLOCKS * block_bytes,), dtype=torch.int8)
        tensors = {}
        offset = 0
        for name, spec in layers.items():
            page = spec.page_size_bytes
            if layout.is_block_outermost:
                place = specs.KVCacheTensor(len(raw), [name], page, block_bytes, offset)
            else:
                place = specs.KVCacheTensor(len(raw), [name], page * BLOCKS, page, offset * BLOCKS)
            kernel_block = self.kernel_block if isinstance(spec, specs.AttentionSpec) else None
            (tensors[name],) = specs.create_kv_cache_views(raw, spec, BLOCKS, layout, place, kernel_block)
            offset += page
        return tensors

    def config(self):
        overrides = [{"total_num_kv_heads": count} for count in self.head_counts.values()]
        architecture = type("Architecture", (list,), {"per_layer_overrides": overrides})(Fake(**it) for it in overrides)
        model = Fake(
            model="m",
            model_arch_config=architecture,
            enable_sleep_mode=False,
            hf_text_config=Fake(to_dict=dict),
            get_total_num_kv_heads=lambda: 4,
            get_total_num_hidden_layers=lambda: 3,
        )
        parallel = Fake(
            tensor_parallel_size=self.ranks,
            decode_context_parallel_size=self.turns,
            cp_kv_cache_interleave_size=4,
            prefill_context_parallel_size=1,
            pipeline_parallel_size=1,
            data_parallel_index=0,
            data_parallel_rank_local=None,
            data_parallel_size=1,
            data_parallel_size_local=1,
            data_parallel_hybrid_lb=False,
            data_parallel_external_lb=False,
            world_size=self.ranks,
            num_ubatches=2,
        )
        draft = Fake(**vars(model) | {"model": self.draft, "revision": None, "hf_config": None})
        return Fake(
            kv_transfer_config=KVTransferConfig(
                kv_connector="KvfabricConnector",
                kv_role=self.role,
                engine_id=self.engine_id,
                kv_connector_extra_config=self.settings,
            ),
            model_config=model,
            parallel_config=Fake(**vars(parallel) | self.parallel),
            scheduler_config=Fake(max_num_batched_tokens=256),
            kv_events_config=None,
            num_prefill_lookahead_tokens=0,
            cache_config=Fake(
                cache_dtype="auto", enable_prefix_caching=True, use_kda_recoverssm=self.settles_states_late
            ),
            speculative_config=self.draft and Fake(method="eagle", draft_model_config=draft, kv_cache_dtype=None),
            compilation_config=Fake(static_forward_context={name: module_for(name) for name in self.tensors[0]}),
        )

    def as_rank(self, rank):
        return patch.multiple(
            _worker,
            get_tensor_model_parallel_rank=lambda: rank,
            get_pp_group=lambda: Fake(rank_in_group=0, is_last_rank=self.is_last_stage),
            get_pcp_group=lambda: Fake(rank_in_group=0),
            get_dcp_group=lambda: Fake(rank_in_group=rank % self.turns),
        )

    def cache_config(self):
        groups = [group_of(layers, manager) for manager, layers in self.groups]
        return Fake(
            kv_cache_groups=groups,
            transfer_group_ids=range(len(groups)),
            needs_kv_cache_zeroing=self.zeroes,
            num_blocks=BLOCKS,
        )

    def describe(self):
        """Starts the scheduler's half, and gives its description."""
        scheduler = KvfabricConnector(self.config(), KVConnectorRole.SCHEDULER, self.cache_config())
        scheduler.bind_kv_cache_manager(Fake(block_pool=None, coordinator=Fake(single_type_managers=[])))
        ranks = {(0, rank): each.get_handshake_metadata() for rank, each in enumerate(self.connectors)}
        scheduler.set_xfer_handshake_metadata_pp_aware(ranks)
        return scheduler.describe()

    def connect(self, rank):
        connector = KvfabricConnector(self.config(), KVConnectorRole.WORKER, self.cache_config())
        with self.as_rank(rank):
            connector.register_kv_caches(self.tensors[rank])
        return connector

    def begin_step(self, orders):
        for connector in self.connectors:
            connector.bind_connector_metadata(orders)
            connector.start_load_kv(None)

    def offer(self, groups, tokens):
        """Begins the step that computes a whole prompt, and says where that is on offer."""
        ticket = next(TICKETS)
        self.begin_step(Orders({ticket: str(ticket)}, [Chunk(ticket, 0, tokens, groups, Note(b"p" * 16))]))
        addresses = {address for each in self.connectors for address in each.get_handshake_metadata().addresses}
        return Source(str(ticket), tuple(addresses), tokens)

    def end_step(self):
        for connector in self.connectors:
            connector.wait_for_save()

    def load(self, source, groups):
        self.begin_step(Orders(loads=[Load(next(TICKETS), source, "request", b"p" * 16, groups)]))
        self.results = {}

    def has_loaded(self):
        for rank, connector in enumerate(self.connectors):
            if (results := connector.get_transfer_results(set())).finished_recving:
                self.results[rank] = not results.failed_recving
        return len(self.results) == self.ranks

    def wait_until_loaded(self):
        """Returns whether every rank's load was whole."""
        eventually(self.has_loaded)
        return all(self.results.values())

    def wait_until_sent(self):
        for connector in self.connectors:
            eventually(lambda each=connector: each.get_transfer_results(set()) and each.news.offers_ended)
            assert not any("failed" in name for name in connector.stats.data)
