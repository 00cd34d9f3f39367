"""Where an engine stands among the data-parallel engines of its server."""

import functools
import re
import sys
from dataclasses import dataclass
from typing import Any

from . import NAME

# In the connector's settings: how many engines the server has in all, and on this host.
SIZES = "_data_parallel_sizes"


@dataclass(frozen=True)
class Engine:
    """Ranks are vLLM's, which count over the whole deployment."""

    id: str
    rank: int
    served: range
    """The ranks behind its API server. The header X-data-parallel-rank is an index into them."""
    neighbours: range
    """Those of them that are on its host."""
    port_offset: int

    @classmethod
    def of(cls, config: Any) -> "Engine":
        parallel = config.parallel_config
        transfer = config.kv_transfer_config
        rank = parallel.data_parallel_index
        local_rank = parallel.data_parallel_rank_local or 0
        if parallel.data_parallel_external_lb:
            alone = range(rank, rank + 1)
            return cls(transfer.engine_id, rank, alone, alone, local_rank)
        size = parallel.data_parallel_size
        local_size = parallel.data_parallel_size_local
        if size == 1:
            size, local_size = transfer.kv_connector_extra_config.get(SIZES, (1, 1))
        first_local = rank - local_rank
        neighbours = range(first_local, max(first_local + local_size, rank + 1))
        served = neighbours if parallel.data_parallel_hybrid_lb else range(max(size, rank + 1))
        return cls(transfer.engine_id, rank, served, neighbours, rank - served.start)

    def id_of(self, rank: int) -> str:
        """The engine id of another rank of this server."""
        return self.id if rank == self.rank else f"{self.id.removesuffix(f'_dp{self.rank}')}_dp{rank}"


def rank_in(engine_id: str) -> int | None:
    """vLLM ends a data-parallel engine's id with its rank."""
    suffix = re.search(r"_dp(\d{1,9})$", engine_id)
    return int(suffix[1]) if suffix else None


def keep_sizes() -> None:
    """Has vLLM note its data-parallel sizes in this connector's settings, when it makes a server's configuration.

    Each engine of a model without experts is told that it is the only one, before any connector is made. vLLM calls
    no hook with the configuration before that.
    """
    # A process that has not loaded this module makes no configuration.
    arguments = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if arguments is None:
        return
    create = arguments.create_engine_config

    @functools.wraps(create)
    def create_and_note(*positional: Any, **named: Any) -> Any:
        config = create(*positional, **named)
        parallel = config.parallel_config
        if config.kv_transfer_config and parallel.data_parallel_size > 1:
            for settings in our_settings(vars(config.kv_transfer_config)):
                settings[SIZES] = [parallel.data_parallel_size, parallel.data_parallel_size_local]
        return config

    arguments.create_engine_config = create_and_note


def our_settings(connector: dict[str, Any]) -> list[dict[str, Any]]:
    """Also from within a `MultiConnector`."""
    if connector.get("kv_connector") == NAME:
        return [connector.setdefault("kv_connector_extra_config", {})]
    children = connector.get("kv_connector_extra_config", {}).get("connectors", [])
    return [settings for child in children for settings in our_settings(child)]
