"""Two hosts on one machine. Each is a network namespace with a core of its own, and two cables join them.

One cable carries the KV, and can be slowed down. The other carries HTTP, and never is. Shaping loopback instead would
put requests, acknowledgements and vLLM's inner traffic in one queue with the KV, as no real network does.
"""

import ctypes
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

# Where Debian keeps `ip` and `tc`.
TOOLS = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}
KV_DEVICE = "kv0"
HTTP_DEVICE = "http0"


@dataclass
class Host:
    namespace_pid: int
    core: int
    kv_address: str
    http_address: str

    def command(self, command: list[str]) -> list[str]:
        """What runs `command` on this host."""
        enter = ["nsenter", f"--net=/proc/{self.namespace_pid}/ns/net"]
        # UCX looks for devices in /sys, which shows those of the namespace that mounted it.
        own_sysfs = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
        pin = ["taskset", "--cpu-list", str(self.core)]
        return [*enter, *own_sysfs, *pin, *command]

    def run(self, line: str) -> None:
        subprocess.run(self.command(line.split()), check=True, env=TOOLS)


@dataclass
class Hosts:
    prefill: Host
    decode: Host
    """Routers, proxies and the client run here too."""

    @contextmanager
    def kv_link(self, bytes_per_second: float | None) -> Iterator[None]:
        """Limits the KV's cable, from prefill to decode. With None it is as fast as the machine."""
        if bytes_per_second is None:
            yield
            return
        limit = f"tbf rate {8 * bytes_per_second:.0f}bit burst 72kb latency 50ms"
        self.prefill.run(f"tc qdisc add dev {KV_DEVICE} root {limit}")
        try:
            yield
        finally:
            self.prefill.run(f"tc qdisc del dev {KV_DEVICE} root")

    def kv_link_bytes(self) -> int:
        """All that the KV's cable has brought to the decode host."""
        table = Path(f"/proc/{self.decode.namespace_pid}/net/dev").read_text()
        return int(table.split(f"{KV_DEVICE}:")[1].split()[0])


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Moves this process to the decode host for good, so that nothing which it starts can be reached from outside."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or os.geteuid() != 0:
        raise SystemExit("this benchmark needs two cores, and root for its network namespaces")
    leave_network()
    os.sched_setaffinity(0, {cores[-1]})
    # `cat` holds the prefill host's namespace until its input closes.
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        prefill = Host(holder.pid, core=cores[0], kv_address="10.0.1.1", http_address="10.0.2.1")
        decode = Host(os.getpid(), core=cores[-1], kv_address="10.0.1.2", http_address="10.0.2.2")
        for device in (KV_DEVICE, HTTP_DEVICE):
            decode.run(f"ip link add name {device} type veth peer name {device} netns {holder.pid}")
        for host in (prefill, decode):
            host.run(f"ip address add {host.kv_address}/24 dev {KV_DEVICE}")
            host.run(f"ip address add {host.http_address}/24 dev {HTTP_DEVICE}")
            for device in ("lo", KV_DEVICE, HTTP_DEVICE):
                host.run(f"ip link set {device} mtu 9000 up")
        yield Hosts(prefill, decode)


def leave_network() -> None:
    """As `os.unshare(os.CLONE_NEWNET)`, which older versions of Python lack."""
    clone_newnet = 0x4000_0000
    if ctypes.CDLL(None, use_errno=True).unshare(clone_newnet) != 0:
        raise OSError(ctypes.get_errno(), "no network namespace could be made")
