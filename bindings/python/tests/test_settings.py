"""Network settings, from arguments and from the environment. Some tests need root, for a namespace of their own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import Pair, noise, start

import kvfabric

KEY = "0123456789abcdef"


def test_streams_rails_and_a_fixed_port_shape_the_lane(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("KVFABRIC_STREAMS", "1")
    monkeypatch.setenv("KVFABRIC_LANE", "quic")
    pair = Pair(lane="tcp", tcp_rails=["127.0.0.1", "127.0.0.2"], tcp_port=port)
    assert [(rail.name, rail.up) for rail in pair.to_b.rails] == [("tcp/0", True), ("tcp/1", True)]
    assert "1 streams each way from 127.0.0.2" in pair.to_b.description
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(kvfabric.PeerError, match=f"{port} is already in use"),
    ):
        Pair(lane="tcp", tcp_port=port)


def test_peers_know_a_fabric_by_the_address_that_it_advertises():
    with start(noise(), listen="0.0.0.0:0", advertise="127.0.0.5", key=KEY) as ours, start(noise(), key=KEY) as theirs:
        assert ours.address.startswith("127.0.0.5:") and not ours.address.endswith(":0")
        ours.connect(theirs.address).wait()
        assert theirs.accept().wait().address == ours.address
    with start(noise(), advertise="[::1]:7") as mapped:
        assert mapped.address == "[::1]:7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_reads_alike_however_it_was_saved(encoding, tmp_path, monkeypatch):
    (tmp_path / "key").write_text(KEY + "\r\n", encoding)
    monkeypatch.setenv("KVFABRIC_KEY", KEY)
    with start(noise(), key_file=tmp_path / "key") as ours, start(noise()) as theirs:
        assert ours.connect(theirs.address).wait().alive
        with (
            start(noise(), key=KEY[::-1]) as stranger,
            pytest.raises(kvfabric.PeerError, match="different cluster key"),
        ):
            stranger.connect(theirs.address).wait()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("streams", 65),
        ("tcp_port", 0),
        ("tcp_rails", "eth0"),
        ("rdma_gid_index", 256),
        ("rdma_mtu", 1500),
        ("rdma_traffic_class", -1),
        ("rdma_service_level", 16),
        ("stall_timeout", "soon"),
    ],
)
def test_a_bad_value_is_named_as_it_was_given(name, value, monkeypatch):
    with pytest.raises(kvfabric.ArgumentError, match=f'^{name} is "{value}"'):
        start(noise(), **{name: value})
    monkeypatch.setenv(f"KVFABRIC_{name.upper()}", str(value))
    with pytest.raises(kvfabric.ArgumentError, match=f'^KVFABRIC_{name.upper()} is "{value}"'):
        start(noise())


def in_namespace(kind, set_up, program):
    if subprocess.run(["unshare", kind, "true"], capture_output=True).returncode and not os.environ.get("CI"):
        pytest.skip("it needs root, for a namespace")
    command = ["unshare", kind, "sh", "-ec", f'{set_up}; exec "$@"', "sh", sys.executable, "-c", program]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=120)


def test_a_name_with_two_addresses_is_reached_on_either(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 both\n127.0.0.2 both\n")
    program = """
from conftest import noise, start
for host in ("127.0.0.1", "127.0.0.2"):
    with start(noise(), listen=f"{host}:0") as listener, start(noise()) as dialer:
        name = listener.address.replace(host, "both")
        assert dialer.connect(name).wait(30).address == listener.address
        assert dialer.connect_ranks([name]).wait(30)[0].address == listener.address
"""
    in_namespace("--mount", f"mount --bind {tmp_path}/hosts /etc/hosts", program)


def test_the_report_and_the_peer_show_that_the_standby_carried_the_bytes():
    program = """
import ctypes, os, subprocess
from concurrent.futures import ThreadPoolExecutor
from conftest import noise, start

def run(line):
    subprocess.run(line, shell=True, check=True)

def on_another_host():
    # A network namespace belongs to one thread, and to those that it starts.
    assert ctypes.CDLL(None).unshare(0x40000000) == 0
    run(f"ip link add far type veth peer name near netns {os.getpid()}")
    run("ip address add 10.0.0.2/24 dev far && ip link set far up")
    return start(noise(), listen="10.0.0.2:0", key="0123456789abcdef", stall_timeout=0.05)

sender = ThreadPoolExecutor(1).submit(on_another_host).result()
run("ip address add 10.0.0.1/24 dev near && ip link set near up")
receiver = start(noise(), key="0123456789abcdef")
peer = receiver.connect(sender.address).wait(60)
run("ip rule add ipproto tcp blackhole")
sending = sender.offer(1, [0], 4).commit()
report = receiver.receive(peer, 1, [0], 4).wait(60)
assert (peer.lane, report.rails) == ("tcp", {"quic": report.nbytes}), report
tcp, quic = peer.rails
assert (tcp.up, quic.standby, quic.received_nbytes) == (False, True, report.nbytes), peer.rails
"""
    in_namespace("--net", "ip link set lo up", program)


def test_a_peer_that_allows_only_one_lane_is_named_as_the_reason():
    with start(noise()) as listener, start(noise(), lane="tcp") as dialer, dialer.connect(listener.address) as meeting:
        assert meeting.wait().lane == "tcp"
        assert "not shm: the peer does not allow it" in listener.accept().wait().description
