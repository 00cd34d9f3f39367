"""`kv_transfer_params`. Any client can write them, so nothing in them is trusted to have its type."""

import hashlib
import ipaddress
import sys
from array import array
from typing import Any
from urllib.parse import urlsplit

from ._data_parallel import rank_in
from ._messages import Bootstrap, Source

VERSION = 1
MAX_RANKS = 1024
MAX_TEXT = 256
WHOLE_PROMPT = sys.maxsize


def ours(request: Any, flag: str | None = None) -> dict[str, Any] | None:
    """The `kvfabric` entry, or None unless the params set `flag`."""
    params = request.kv_transfer_params
    if not isinstance(params, dict) or (flag and not params.get(flag)):
        return None
    return entry if isinstance(entry := params.get("kvfabric"), dict) else {}


def is_text(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_TEXT and value.isascii()


def to_offer(request: Any) -> dict[str, Any] | None:
    """The entry of a request for prefill. A router that speaks Mooncake's protocol names the hand-off outside it."""
    entry = ours(request, "do_remote_decode")
    if entry is None or "id" in entry or request.kv_transfer_params.get("transfer_id") is None:
        return entry
    return {"id": request.kv_transfer_params["transfer_id"], "siblings": True}


def source(request: Any, prompt: int) -> Source | None:
    """Where one of the request's prompts is on offer, if it is. Raises ValueError if that cannot be told."""
    entry = ours(request, "do_remote_prefill")
    if entry is None:
        return None
    if "ranks" not in entry and "remote_bootstrap_addr" in request.kv_transfer_params:
        return source_to_look_up(request.kv_transfer_params, prompt)
    if prompt > 0 and entry.get("siblings") is not True:
        return None
    if entry.get("version") != VERSION:
        raise ValueError("they do not come from a kvfabric connector of this version; use it on both servers")
    tokens = entry.get("tokens")
    if not is_text(entry.get("id")) or type(tokens) is not int or tokens < 1:
        raise ValueError("they have no id, or no token count")
    # The count is the first prompt's.
    tokens = tokens if prompt == 0 else WHOLE_PROMPT
    return Source(handoff_id(entry["id"], prompt), addresses_in(entry.get("ranks")), tokens)


def source_to_look_up(params: dict[str, Any], prompt: int) -> Source | None:
    """From the params of Mooncake's protocol."""
    if not all(is_text(params.get(name)) for name in ("transfer_id", "remote_engine_id", "remote_bootstrap_addr")):
        raise ValueError("transfer_id, remote_engine_id and remote_bootstrap_addr must be short ASCII text")
    url = urlsplit(params["remote_bootstrap_addr"])
    if url.scheme != "http" or not url.hostname or not url.port:
        raise ValueError("remote_bootstrap_addr is not http://HOST:PORT")
    engine_id = params["remote_engine_id"]
    if prompt > 0 and rank_in(engine_id) is not None:
        # A data-parallel engine offers only the first prompt.
        return None
    return Source(
        handoff_id(params["transfer_id"], prompt), (), WHOLE_PROMPT, Bootstrap(url.hostname, url.port, engine_id)
    )


def addresses_in(ranks: object) -> tuple[str, ...]:
    """Each once. Raises ValueError, with the cause."""
    if not isinstance(ranks, list) or not 0 < len(ranks) <= MAX_RANKS:
        raise ValueError(f"there must be 1 to {MAX_RANKS} ranks")
    for rank in ranks:
        if not isinstance(rank, list) or not all(address is None or is_address(address) for address in rank):
            raise ValueError("a rank is not a list of IP addresses with ports")
    addresses = tuple(dict.fromkeys(address for rank in ranks for address in rank if address))
    if not 0 < len(addresses) <= 2 * MAX_RANKS:
        raise ValueError(f"the ranks must have 1 to {2 * MAX_RANKS} addresses")
    return addresses


def handoff_id(id: str, prompt: int) -> str:
    """The first prompt's is what connectors of every release call their first hand-off."""
    return f"{id}/0" if prompt == 0 else f"{id}/0/{prompt}"


def is_address(value: Any) -> bool:
    """Not a host name, whose look-up would hold up every request."""
    try:
        return is_text(value) and bool(ipaddress.ip_address(value.rpartition(":")[0].strip("[]")))
    except ValueError:
        return False


def media(request: Any) -> list[str]:
    """What identifies the prompt's images and sounds. A decode server that has only tokens takes prefill's word."""
    if request.mm_features:
        return [feature.identifier for feature in request.mm_features]
    told = (ours(request, "do_remote_prefill") or {}).get("media")
    return told if isinstance(told, list) and all(isinstance(each, str) for each in told) else []


def digest(request: Any, tokens: int) -> bytes:
    """Of all that the KV of the first `tokens` positions depends on, besides the weights."""
    adapter = request.lora_request and request.lora_request.lora_name
    others = repr((adapter, media(request))).encode()
    return hashlib.blake2b(array("q", request.prompt_token_ids[:tokens]).tobytes() + others, digest_size=16).digest()
