"""Dynamo's vLLM worker refuses a connector that is not in its table of protocols."""

import importlib
import sys

from . import NAME


def add_to_protocols() -> None:
    """Does nothing outside such a worker.

    Dynamo asks decode only once prefill has answered, whatever the protocol. NIXL's passes that answer on, and so
    needs no look-up and no further port.
    """
    if "dynamo.vllm" not in sys.modules:
        return
    try:
        protocols = importlib.import_module("dynamo.vllm.kv_connector_protocols")
    except ModuleNotFoundError:
        # A release without the table has nothing to add to.
        return
    protocols.KV_CONNECTOR_PROTOCOLS.setdefault(NAME, protocols.NixlConnectorProtocol)
