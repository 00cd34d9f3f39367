"""The vLLM connector, for vLLM 0.31, 0.32 and 0.36. docs/vllm.md says how to use it."""

from typing import Any

NAME = "KvfabricConnector"


def register() -> None:
    """vLLM calls this in each of its processes, as a plugin."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from . import _data_parallel, _dynamo

    KVConnectorFactory.register_connector(NAME, __name__, NAME)
    _data_parallel.keep_sizes()
    _dynamo.add_to_protocols()


def __getattr__(name: str) -> Any:
    """vLLM asks for the connector only if it is chosen. Plugins load before most of vLLM can be imported."""
    if name != NAME:
        raise AttributeError(name)
    from . import _versions

    _versions.check()
    from ._connector import KvfabricConnector

    return KvfabricConnector
