"""Measures the links to a decode engine by writing into its scratch memory, with no prompt and no step of vLLM's."""

import contextlib
from dataclasses import dataclass

from ..errors import ArgumentError, PeerError, ResourceError
from . import _params, _scratch
from ._caches import Cache
from ._messages import Link
from ._peers import link_to


@dataclass
class Probe:
    addresses: tuple[str, ...]
    targets: dict[str, int]
    """For each address, where the scratch memory lies in its process."""
    nbytes: int

    @classmethod
    def read(cls, body: object) -> "Probe":
        """Raises ValueError, with the cause."""
        if not isinstance(body, dict):
            raise ValueError('it must be an object with "ranks", "probe" and "bytes"')
        addresses = _params.addresses_in(body.get("ranks"))
        targets = body.get("probe")
        if not isinstance(targets, dict) or not targets or not all(map(is_count, targets.values())):
            raise ValueError('"probe" must be as the decode engine describes it; if that has none, upgrade it')
        if not is_count(body.get("bytes")):
            raise ValueError('"bytes" must be a whole number, from 0')
        return cls(addresses, targets, min(body["bytes"], _scratch.NBYTES))


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 64


async def measure(cache: Cache, probe: Probe) -> dict[str, Link]:
    """The links to those of the ranks that share KV with this one. They share the probe's bytes too."""
    if cache.scratch is None:
        raise ResourceError("this engine has no memory for probes; its log says why")
    peers = await cache.peers.reach(probe.addresses)
    share = max(1, probe.nbytes // len(peers))
    with contextlib.ExitStack() as cancel_on_exit:
        writes = []
        for peer in peers:
            if peer.address not in probe.targets:
                raise ArgumentError(f'"probe" has nothing for {peer.address}; describe the decode engine again')
            target = probe.targets[peer.address]
            write = cache.fabric.write(peer, _scratch.FENCE, [cache.scratch.address], [target], [share])
            writes.append(cancel_on_exit.enter_context(write))
        for write in writes:
            await write
    links = {peer.address: link for peer in peers if (link := link_to(peer))}
    if len(links) < len(peers):
        raise PeerError("a rank of the decode engine left during the probe")
    return links
