"""Who takes the two cores, and how to keep idle servers off them."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Places in /proc/PID/stat, counted from the field after the program's name.
SESSION = 3
USER_TICKS = 11
SYSTEM_TICKS = 12
# The columns of a core's line in /proc/stat.
CORE_STATES = ["user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"]

QUIET_SECONDS = 0.25
QUIET_SHARE = 0.1


def cpu_seconds(servers: Iterable[Any]) -> float:
    """Of the servers, each with all its processes."""
    # Each server leads a session, which holds all that it started.
    leaders = {server.process.pid for server in servers}
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        # A process may end meanwhile.
        with suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            if int(fields[SESSION]) in leaders:
                ticks += int(fields[USER_TICKS]) + int(fields[SYSTEM_TICKS])
    return ticks / TICKS_PER_SECOND


def taken_seconds(cores: list[int]) -> float:
    """The time that any program took from these cores, or that the hypervisor withheld."""
    names = {f"cpu{core}" for core in cores}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in names:
            ticks += sum(int(counts[CORE_STATES.index(state)]) for state in ("user", "nice", "system", "steal"))
    return ticks / TICKS_PER_SECOND


def wait_until_quiet(servers: set[Any]) -> None:
    """A server has work left over after a request, or after a pause. One that never calms is measured as it is."""
    for _ in range(20):
        before = cpu_seconds(servers)
        time.sleep(QUIET_SECONDS)
        if cpu_seconds(servers) - before < QUIET_SHARE * QUIET_SECONDS:
            return


@contextmanager
def paused(servers: set[Any]) -> Iterator[None]:
    for server in servers:
        os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
