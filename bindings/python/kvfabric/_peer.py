from dataclasses import dataclass, field

from . import _native
from ._arguments import count, handoff_id
from .errors import ClosedError, PeerError


@dataclass(frozen=True)
class Layout:
    """What a rank's cache holds. Layers and heads have the model's numbers."""

    layers: range
    heads: range
    head_dim: int
    dtype: str
    block_tokens: int
    token_bytes: int
    format: str | None = field(default=None, compare=False)
    """Where `dtype` is "fp8", the exact format if it is known, such as "float8_e4m3fn"."""


@dataclass(frozen=True)
class Rail:
    """One of a peer's paths, as it is now."""

    name: str
    """Its lane, followed by a number if that has several rails, such as "rdma/1"."""
    up: bool
    standby: bool
    """It is used only while no other rail is up."""
    description: str
    """How it works, or why it is down."""
    sent_nbytes: int
    received_nbytes: int


def layout_of(described: "_native._Layout") -> Layout:
    layers, heads, head_dim, dtype, block_tokens, token_bytes, format = described
    return Layout(range(*layers), range(*heads), head_dim, dtype, block_tokens, token_bytes, format)


class Peer:
    """A session with another fabric. Once it has ended it stays so: connect again for a new one."""

    address: str
    """Where it listens, or else where it dialled from."""
    lane: str
    """The lane that was chosen. `rails` says whether its standby has had to step in."""
    description: str
    """How the lane worked when the session began, and why each faster one was passed over."""
    layout: Layout
    """Missing if the peer's cache has groups."""

    def __init__(self, remote: _native.Remote) -> None:
        self._remote = remote
        self.address, self.lane, self.description, layout = remote.facts()
        if layout:
            self.layout = layout_of(layout)

    @property
    def rails(self) -> list[Rail]:
        """Each rail, with the bytes that it has carried."""
        return [Rail(*rail) for rail in self._remote.rails()]

    @property
    def alive(self) -> bool:
        try:
            self._remote.check()
        except (PeerError, ClosedError):
            return False
        return True

    def estimate(self, nbytes: int) -> float:
        """The seconds that `nbytes` would take to reach the peer now, behind all that is released and waiting."""
        return self._remote.estimate(count("the size", nbytes))

    def handoff_nbytes(self, tokens: int) -> int:
        """The most that a hand-off of `tokens` tokens to this peer moves, for `estimate`."""
        return self._remote.handoff_bytes(count("tokens", tokens))

    def renew(self, id: int | str) -> None:
        """Says that this side still means to take the peer's offer `id`, whose time-out then starts again."""
        self._remote.renew(handoff_id(id))

    def reject(self, id: int | str, reason: str) -> None:
        """Says that this side will not send `id`, so that the peer's receive fails now."""
        self._remote.reject(handoff_id(id), reason)

    def decline(self, id: int | str, reason: str) -> None:
        """Says that this side will not receive `id`, so that the peer's send or offer ends now."""
        self._remote.decline(handoff_id(id), reason)

    def close(self) -> None:
        """Ends the session, and fails its hand-offs on both sides."""
        self._remote.close()

    def __repr__(self) -> str:
        return f"<Peer {self.address} by {self.lane}>"
