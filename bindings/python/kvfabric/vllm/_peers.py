"""One fabric's peers: meeting them, estimating their links, and logging how each is reached."""

import contextlib
import time

from vllm.logger import init_logger

from .._fabric import Fabric
from .._peer import Peer
from .._pending import Pending
from ..errors import Error
from ._messages import Link

logger = init_logger("vllm.kvfabric")
# The tokens by which a link's rate is read from the fabric's estimate.
YARDSTICK = 1 << 14
LOOK_EVERY = 1.0


class Peers:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.callers: list[Peer] = []
        # Those that probes have dialled. They use the same session when they load, and so never become callers.
        # Only the probes' thread assigns to it.
        self.probed: list[Peer] = []
        self.next_caller = fabric.accept()
        self.meetings: dict[tuple[str, ...], Pending[list[Peer]]] = {}
        self.unlogged: list[Pending[list[Peer]]] = []
        # The peers that the log has told of, each with its rails that are down.
        self.down: dict[Peer, set[str]] = {}
        self.looked_at = 0.0

    def meet(self, addresses: tuple[str, ...]) -> Pending[list[Peer]]:
        if not (known := self.meetings.get(addresses)) or not is_usable(known):
            self.meetings = {to: meeting for to, meeting in self.meetings.items() if is_usable(meeting)}
            self.meetings[addresses] = self.fabric.connect_ranks(addresses)
            self.unlogged.append(self.meetings[addresses])
        return self.meetings[addresses]

    async def reach(self, addresses: tuple[str, ...]) -> list[Peer]:
        """For a probe, on its own thread: those of an engine's ranks that share KV with this one."""
        known = {peer.address: peer for peer in self.receivers() if peer.address in addresses}
        if known:
            return list(known.values())
        dialled = await self.fabric.connect_ranks(addresses)
        self.probed = [peer for peer in self.probed if peer.alive and peer.address not in addresses] + dialled
        return dialled

    def receivers(self) -> list[Peer]:
        """The live peers that may ask for KV."""
        return [peer for peer in self.callers + self.probed if peer.alive]

    def links(self) -> dict[str, Link]:
        self.greet_new()
        return {peer.address: link for peer in self.receivers() if (link := link_to(peer))}

    def lane_of_callers(self) -> str:
        """An offer that failed does not say who asked for it, so its lane is known only if all peers have the same."""
        lanes = {peer.lane for peer in self.callers + self.probed}
        return lanes.pop() if len(lanes) == 1 else "none"

    def look(self) -> list[str]:
        """Logs what has changed, and gives the lane of each rail that has gone down since the last look."""
        self.greet_new()
        if time.monotonic() - self.looked_at < LOOK_EVERY:
            return []
        self.looked_at = time.monotonic()
        for peer in [peer for peer in self.down if not peer.alive]:
            logger.info("The KV peer %s is gone", peer.address)
            del self.down[peer]
        self.callers = [peer for peer in self.callers if peer.alive]
        for peer in self.probed:
            if peer.alive and peer not in self.down:
                self.greet(peer)
        return [lane for peer in self.down for lane in self.look_at(peer)]

    def greet_new(self) -> None:
        while self.next_caller.done():
            self.callers.append(self.next_caller.wait())
            self.greet(self.callers[-1])
            self.next_caller = self.fabric.accept()
        for meeting in [meeting for meeting in self.unlogged if meeting.done()]:
            self.unlogged.remove(meeting)
            with contextlib.suppress(Error):
                for peer in meeting.wait():
                    self.greet(peer)

    def greet(self, peer: Peer) -> None:
        """Once for each session, though both sides may have dialled."""
        if any(known.address == peer.address and known.alive for known in self.down):
            return
        logger.info("The KV peer %s is reached by %s", peer.address, peer.description)
        self.down[peer] = {rail.name for rail in peer.rails if not rail.up}

    def look_at(self, peer: Peer) -> list[str]:
        rails = peer.rails
        up = [rail for rail in rails if rail.up]
        in_use = ", ".join(rail.name for rail in [rail for rail in up if not rail.standby] or up)
        failed = [rail for rail in rails if not rail.up and rail.name not in self.down[peer]]
        for rail in failed:
            logger.warning(
                "KV falls back to %s, as %s to %s is down: %s", in_use, rail.name, peer.address, rail.description
            )
        for rail in up:
            if rail.name in self.down[peer]:
                logger.info("The rail %s to the KV peer %s is up again", rail.name, peer.address)
        self.down[peer] = {rail.name for rail in rails if not rail.up}
        return [rail.name.partition("/")[0] for rail in failed]


def link_to(peer: Peer) -> Link | None:
    try:
        wait = peer.estimate(0)
        # What a request has once, such as a recurrent state, is no cost of its tokens.
        nbytes = peer.handoff_nbytes(2 * YARDSTICK) - peer.handoff_nbytes(YARDSTICK)
        return Link(peer.lane, wait, max(0.0, peer.estimate(nbytes) - wait) / YARDSTICK)
    except Error:
        return None


def is_usable(meeting: Pending[list[Peer]]) -> bool:
    try:
        return not meeting.done() or all(peer.alive for peer in meeting.wait())
    except Error:
        return False
