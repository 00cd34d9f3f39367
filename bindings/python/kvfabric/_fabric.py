import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex
from weakref import WeakSet

from . import _native
from ._arguments import handoff_id, with_own_id
from ._cache import Names, Pages, export_groups
from ._peer import Layout, Peer, layout_of
from ._pending import Pending, Report, Sending, report_of, report_of_write
from ._regions import Fence, Region, columns_of, ordinal
from ._tensors import Registration
from .errors import ArgumentError, Error

# An added cache takes them from the first.
SHAPE_SETTINGS = ("axes", "dtype", "first_layer", "first_head")


class Fabric:
    """One rank's KV cache, and its connections. It runs on threads of its own, and any thread may call it.

    Args:
        cache: A tensor for each layer, a (K, V) pair for each layer, or one tensor with an axis L. They may come from
            PyTorch, NumPy or any DLPack source, on the host or on a GPU. They are kept until `close`, and not copied.
            For a model whose layers differ, or that keeps more than K and V, it is a dict of named `Group`s.
        axes: A letter for each axis: L layers, B pages, N a page's tokens, H heads, 2 for K and V, and last either D, a
            head's elements, or C, its K and then its V. With no pairs, 2 or C, the cache is a latent (MLA).
        model: Any text that names the weights. Peers with another are refused.
        first_layer, first_head: The model's numbers for the first that this rank holds.
        replicas: How many ranks of this worker hold the same heads and layers.
        dtype: "bf16", "f16", "f32" or an 8-bit format such as "float8_e4m3fn", if the tensors' own type only stands in
            for it. "fp8" stands for whichever 8-bit format the peer has.

    Each of the rest that is not given comes from the environment, where `tcp_port` is KVFABRIC_TCP_PORT.

    Args:
        listen: The UDP "host:port" to take sessions on. Port 0 picks one. Any but loopback needs a key.
        advertise: The "host" or "host:port" at which peers reach it, if that is not where it listens.
        key, key_file: The cluster key, of 16 or more bytes, or a file with it. White space around it is ignored.
        other_key, other_key_file: A key that is accepted too, while keys change.
        lane: "auto", or the only lane to use.
        require_encryption: Rules out lanes that would carry plain bytes to another host.
        peer_timeout: The seconds that a peer may stay silent before it counts as gone, 5 by default.
        stall_timeout: The seconds that a rail may land nothing before another takes over, 1 by default.
        link_gbps: Paces what this side sends.
        coding: ``auto`` (lossless, while the link is slow), ``off``, ``lossless``, or the lossy ``fp8``.
        streams: The streams of tcp, or how many threads of shm may copy for one peer.
        tcp_port: The listener's port for the tcp lane, for a firewall's sake.
        tcp_rails: Addresses of this host, each a rail to the address at the same place in the peer's list.
        rdma_devices: The rails of the rdma lane, such as "mlx5_0" or "mlx5_0:1", paired in the same way.
        rdma_gid_index, rdma_mtu, rdma_traffic_class, rdma_service_level: As docs/rdma.md describes.
    """

    address: str | None
    """Where peers reach it, with the real port."""
    layout: Layout
    """Missing if the cache has groups, as is `pages`."""
    pages: int

    def __init__(
        self,
        cache: Any,
        *,
        model: str,
        axes: str | None = None,
        first_layer: int | None = None,
        first_head: int | None = None,
        replicas: int = 1,
        dtype: str | None = None,
        listen: str | None = None,
        advertise: str | None = None,
        key: bytes | str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        other_key: bytes | str | None = None,
        other_key_file: str | os.PathLike[str] | None = None,
        lane: str | None = None,
        require_encryption: bool | None = None,
        peer_timeout: float | None = None,
        stall_timeout: float | None = None,
        link_gbps: float | None = None,
        coding: str | None = None,
        streams: int | None = None,
        tcp_port: int | None = None,
        advertise_tcp_port: int | None = None,
        tcp_rails: Sequence[str] | None = None,
        rdma_devices: Sequence[str] | None = None,
        rdma_gid_index: int | None = None,
        rdma_mtu: int | None = None,
        rdma_traffic_class: int | None = None,
        rdma_service_level: int | None = None,
    ) -> None:
        # Every keyword is a setting of the same name.
        given = dict(locals())
        del given["self"], given["cache"]
        self._shape = {name: given[name] for name in SHAPE_SETTINGS}
        self._regions: WeakSet[Region] = WeakSet()
        self._start(_native.Node, cache, given)

    @classmethod
    def for_regions(cls, *, model: str, device: int | None = None, **settings: Any) -> "Fabric":
        """A fabric with no cache, for batch writes on the host or on a CUDA `device`. It meets only its own kind.

        The settings are those of the constructor that may come from the environment.
        """
        fabric = cls.__new__(cls)
        fabric._shape = {}
        fabric._regions = WeakSet()
        fabric._registration = Registration()
        fabric._names = Names(None)
        fabric._node = _native.Node.for_regions(ordinal(device), as_settings(settings | {"model": model}))
        fabric.address = fabric._node.address()
        return fabric

    def add_cache(self, cache: Any) -> "Fabric":
        """Adds tensors of the same shape as this fabric's own, with any number of pages, while hand-offs run.

        The result is a fabric over them with the same peers. Closing it takes only those tensors out. To grow a cache,
        add the larger view of it, and close the smaller one when its hand-offs have ended.
        """
        added = Fabric.__new__(Fabric)
        added._shape = self._shape
        added._regions = self._regions
        added._start(self._node.add_cache, cache, dict(self._shape))
        return added

    def register(self, memory: Any) -> Region:
        """Lets batches be written from and into a dense tensor, a `Segment`, or a list of them, by all peers.

        It returns once the lanes reach the memory, and is deaf to Ctrl-C until then. While a fence is open, a peer may
        write any of it. Do not move a tensor's memory until the region is closed.
        """
        region = Region(self._node, memory)
        self._regions.add(region)
        return region

    def admit_writes(self, id: int | str) -> Fence:
        """Lets peers `write` into this fabric's regions under `id`, until the fence is closed or dropped."""
        self._check_regions()
        try:
            return Fence(self._node.admit_writes(handoff_id(id)))
        except Error as error:
            raise with_own_id(error, id) from None

    def write(
        self,
        to: Peer,
        id: int | str,
        sources: Iterable[SupportsIndex],
        destinations: Iterable[SupportsIndex],
        lengths: Iterable[SupportsIndex],
        *,
        timeout: float = 30.0,
    ) -> Pending[Report]:
        """Starts to write ranges from addresses in this side's regions to addresses in the peer's.

        The peer must admit writes under `id`, which any number of batches may share. A report means that every byte
        lies in its memory. A batch has at most 65,536 ranges, and less than 4 GiB.
        """
        if not isinstance(to, Peer):
            raise ArgumentError(f"{to!r} is no peer; a batch goes to one")
        self._check_regions()
        operation = self._node.write(to._remote, handoff_id(id), columns_of(sources, destinations, lengths), timeout)
        return Pending(operation, report_of_write, id)

    def connect(self, address: str) -> Pending[Peer]:
        """Dials the fabric that listens at "host:port". Two fabrics have one session, however often they dial."""
        return Pending(self._node.connect(address), first_peer)

    def connect_ranks(self, addresses: Sequence[str]) -> Pending[list[Peer]]:
        """Dials all the ranks of another worker, and gives those that share heads and layers with this one."""
        return Pending(self._node.connect_ranks(list(addresses)), lambda remotes: list(map(Peer, remotes)))

    def accept(self) -> Pending[Peer]:
        """Gives the next peer that dialled this fabric. Peers are let in whether or not this is called."""
        return Pending(self._node.accept(), first_peer)

    def send(
        self,
        to: Peer | Sequence[Peer],
        id: int | str,
        pages: Pages,
        tokens: int,
        *,
        timeout: float = 30.0,
    ) -> Sending:
        """Starts to send `tokens` tokens, which lie in `pages` from position 0, before or while they are computed.

        Each of several ranks gets the heads and layers that it holds. Do not reuse the pages until it has ended.

        For a cache of groups, `pages` is a dict with each group's pages or `Table`. One may be left for `extend`.
        """
        return self._send(remotes_of(to), id, pages, tokens, timeout)

    def offer(self, id: int | str, pages: Pages, tokens: int, *, timeout: float = 30.0) -> Sending:
        """Like `send`, but to whichever peer, or whichever worker's ranks, ask for `id`."""
        return self._send(None, id, pages, tokens, timeout)

    def receive(
        self,
        sender: Peer | Sequence[Peer],
        id: int | str,
        pages: Pages,
        tokens: int,
        *,
        cached: int = 0,
        timeout: float = 30.0,
    ) -> Pending[Report]:
        """Starts to receive the positions from `cached` to `tokens` into `pages`, the table from position 0.

        A rank of a worker passes the list from `connect_ranks`, even if it has one entry. The pages are whole only if
        the result is a report. Leave them alone until it has ended.

        For a cache of groups, `pages` is a dict with each group's pages or `Table`, and the sender must have them all.
        """
        self._registration.check()
        location = self._names.to_receive(pages, tokens, cached)
        operation = self._node.receive(remotes_of(sender), handoff_id(id), location, timeout)
        return Pending(operation, partial(report_of, self._names), id)

    def close(self) -> None:
        """Cancels what is under way, leaves the peers, and lets the tensors go."""
        self._node.close()
        self._registration.forget()

    def __enter__(self) -> "Fabric":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_regions(self) -> None:
        for region in self._regions.copy():
            region._registration.check()

    def _start(self, start: Callable[..., _native.Node], cache: Any, settings: dict[str, object]) -> None:
        self._registration = Registration()
        if isinstance(cache, Mapping):
            self._node = start([], export_groups(cache, self._registration), as_settings(settings))
        else:
            tensors, settings["paired"] = self._registration.export_layers(cache)
            self._node = start(tensors, [], as_settings(settings))
        self._names = Names(cache if isinstance(cache, Mapping) else None)
        self.address = self._node.address()
        if pool := self._node.layout():
            self.layout = layout_of(pool[0])
            self.pages = pool[1]

    def _send(
        self,
        to: _native.Remote | list[_native.Remote] | None,
        id: int | str,
        pages: Pages,
        tokens: int,
        timeout: float,
    ) -> Sending:
        self._registration.check()
        try:
            operation = self._node.send(to, handoff_id(id), self._names.to_send(pages, tokens), timeout)
        except Error as error:
            raise with_own_id(error, id) from None
        return Sending(operation, self._names, id)


def as_settings(given: dict[str, object]) -> dict[str, bytes]:
    return {name: as_text(value) for name, value in given.items() if value is not None}


def as_text(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, list | tuple):
        return b",".join(map(as_text, value))
    return (str(value).lower() if isinstance(value, bool) else str(value)).encode(errors="surrogateescape")


def first_peer(remotes: list[_native.Remote]) -> Peer:
    return Peer(remotes[0])


def remotes_of(peers: Peer | Sequence[Peer]) -> _native.Remote | list[_native.Remote]:
    if isinstance(peers, Peer):
        return peers._remote
    if not isinstance(peers, Sequence) or not all(isinstance(peer, Peer) for peer in peers):
        raise ArgumentError(f"{peers!r} is no peer or list of peers; pass what a wait for connect gives")
    return [peer._remote for peer in peers]
