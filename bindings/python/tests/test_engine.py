"""Batch writes, added caches, the completion queue, and what a process around a fabric may do."""

import asyncio
import os
import select
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from conftest import AXES, SHAPE, need, noise, start

import kvfabric


def address(array):
    return array.ctypes.data


@pytest.fixture
def writers():
    with (
        kvfabric.Fabric.for_regions(model="m", peer_timeout=60) as writer,
        kvfabric.Fabric.for_regions(model="m", listen="127.0.0.1:0", peer_timeout=60) as target,
    ):
        yield writer, target, writer.connect(target.address).wait()


def test_a_batch_lands_until_its_fence_closes(writers):
    writer, target, peer = writers
    source = np.frombuffer(kvfabric.allocate(1000), np.uint8)
    source[:] = np.arange(1000) % 251
    place = np.zeros(2000, np.uint8)
    with writer.register(source), target.register([kvfabric.Segment(address(place), 1000)]) as region:
        region.grow(place)
        batch = (address(source) + np.array([0, 900]), [address(place) + 1500, address(place)], [10, 100])
        with target.admit_writes("room 1"):
            writing = writer.write(peer, "room 1", *batch)
            assert (writing.wait().nbytes, writing.id) == (110, "room 1")
        assert (place[1500:1510] == source[:10]).all() and (place[:100] == source[900:]).all()
        place[:] = 0
        with pytest.raises(kvfabric.AbortedError, match="'room 1': its fence for that id is closed"):
            writer.write(peer, "room 1", *batch).wait()
        assert not place.any()


def test_bad_memory_and_bad_batches_are_named(writers):
    writer, _, peer = writers
    array = np.zeros((4, 4))
    for memory, cause in [
        (array[:, :2], "has gaps"),
        ([], "no memory"),
        (7, "supports DLPack"),
        (kvfabric.Segment(0, 8), "cannot be 8 bytes"),
        (kvfabric.Segment(8, -1), "must be between"),
        (kvfabric.Segment(8, 8, "cuda"), "CUDA ordinal"),
        (kvfabric.Segment(8, 8, 0), "a fabric of its own"),
    ]:
        with pytest.raises(kvfabric.Error, match=cause):
            writer.register(memory)
    for batch, cause in [(([1], [1], []), "0 lengths"), (([1], [1], [-1]), "between"), (([8], [8], [1]), "register")]:
        with pytest.raises(kvfabric.ArgumentError, match=cause):
            writer.write(peer, 1, *batch).wait()
    region = writer.register(array.T)
    writer.close()
    with pytest.raises(kvfabric.ClosedError):
        region.grow(array)


def test_a_tensor_that_has_moved_stops_batches_until_its_region_is_closed(writers):
    writer, _, peer = writers
    tensor = need("torch").ones(4096)
    old_address = tensor.data_ptr()
    with writer.register(tensor):
        tensor.share_memory_()
        with pytest.raises(kvfabric.TensorError, match="moved"):
            writer.write(peer, 1, [old_address], [8], [8])
        with pytest.raises(kvfabric.TensorError, match="moved"):
            writer.admit_writes(1)
    writer.admit_writes(1).close()


def test_a_fabric_for_regions_says_that_it_has_no_cache(writers, pair):
    _, target, _ = writers
    for call in (lambda: target.offer(1, [0], 4), lambda: target.add_cache(noise())):
        with pytest.raises(kvfabric.ArgumentError, match="has no cache"):
            call()
    with pytest.raises(kvfabric.ArgumentError, match="only one side has a cache"):
        pair.a.connect(target.address).wait()


def test_regions_and_fences_outlive_the_added_cache_that_they_came_through(pair):
    place = np.zeros(8, np.uint8)
    with pair.b.add_cache(noise()) as added:
        region, fence = added.register(place), added.admit_writes(1)
    with region, fence, pair.a.register(pair.source):
        pair.a.write(pair.to_b, 1, [address(pair.source)], [address(place)], [8]).wait()
    assert place.tobytes() == pair.source.tobytes()[:8]


def test_an_added_cache_shares_the_peers_and_closes_by_itself(pair):
    larger = np.zeros((SHAPE[0], 20, *SHAPE[2:]), np.float32)
    with pair.b.add_cache(larger) as added:
        sending = pair.a.send(pair.to_b, 1, [2], 4).commit()
        added.receive(pair.to_a, 1, [19], 4).wait()
        assert added.pages == 20 and sending.wait() and (larger[:, 19] == pair.source[:, 2]).all()
        unfinished = added.receive(pair.to_a, 2, [0], 4)
    with pytest.raises(kvfabric.ClosedError):
        unfinished.wait()
    with pytest.raises(kvfabric.ArgumentError, match="more than its page counts"):
        pair.b.add_cache(larger[:2])
    sending = pair.a.send(pair.to_b, 3, [2], 4).commit()
    assert pair.b.receive(pair.to_a, 3, [0], 4).wait(spin=True).tokens == range(4)
    added = pair.b.add_cache(larger)
    orphan = pair.b.add_cache(larger.copy()).receive(pair.to_a, 5, [0], 4)
    pair.b.close()
    with pytest.raises(kvfabric.ClosedError):
        added.offer(4, [0], 4)
    with pytest.raises(kvfabric.ClosedError):
        orphan.wait(0)


def test_the_queue_gives_what_has_ended_even_a_send_before_its_commit(pair):
    queue = kvfabric.Completions()
    for page in range(4):
        queue.add(pair.b.receive(pair.to_a, f"r{page}", [page], 4))
    queue.add(pair.a.send(pair.to_b, "open", [7], 4))
    assert queue.next(0) is None and select.select([queue], [], [], 0)[0] == []
    pair.a.send(pair.to_b, "r2", [0], 4).commit().wait()
    assert select.select([queue], [], [], 60)[0] and queue.next(0).id == "r2"
    pair.to_a.decline("open", "the client left")
    with pytest.raises(kvfabric.AbortedError, match="the client left"):
        queue.next().wait()
    assert len(queue) == 3


def test_a_task_hears_of_a_send_that_fails_before_its_commit(pair):
    async def run():
        asyncio.get_running_loop().call_soon(pair.to_a.decline, 1, "no")
        await pair.a.send(pair.to_b, 1, [0], 4)

    with pytest.raises(kvfabric.AbortedError):
        asyncio.run(run())


def test_a_send_that_was_declined_before_it_began_fails_only_in_its_wait(pair):
    pair.to_a.decline(1, "the client left")
    # The session keeps its order, so the decline has arrived before this ends.
    sending = pair.a.send(pair.to_b, 2, [0], 4).commit()
    pair.b.receive(pair.to_a, 2, [0], 4).wait()
    sending = pair.a.send(pair.to_b, 1, [0], 4)
    sending.release(0)
    sending.extend([0, 1], 8)
    with pytest.raises(kvfabric.AbortedError, match="the client left"):
        sending.commit().wait()


def test_an_extension_reads_only_the_end_of_its_table():
    class Counted:
        reads = 0

        def __init__(self, page):
            self.page = page

        def __index__(self):
            Counted.reads += 1
            return self.page

    source = noise((1, 1000, 2, 4, 1, 2))
    target = np.zeros_like(source)
    pages = [Counted(999 - page) for page in range(1000)]
    with start(source) as a, start(target) as b:
        sending = a.offer(1, pages[:100], 400)
        for end in range(200, 1001, 100):
            sending.extend(pages[:end], 4 * end)
        assert Counted.reads == 1000 + 9 * 64
        with pytest.raises(kvfabric.ArgumentError, match="only add"):
            sending.extend(range(1000), 4000)
        sending.commit()
        b.receive(b.connect(a.address).wait(), 1, range(1000), 4000).wait()
    assert (target == source[:, ::-1]).all()


def test_a_forked_child_does_not_keep_the_port():
    first = start(noise())
    (to_child, from_parent), (to_parent, from_child) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.write(from_child, b"!")
        os.read(to_child, 1)
        os._exit(0)
    try:
        os.read(to_parent, 1)
        first.close()
        with start(noise(), listen=first.address) as second:
            assert second.address == first.address
    finally:
        os.write(from_parent, b"!")
        os.waitpid(child, 0)


@pytest.mark.parametrize("lane", ["shm", "tcp", "quic"])
def test_a_sender_may_exit_the_moment_that_it_hears_of_success(lane):
    with start(noise(), lane=lane) as receiver:
        for id in range(10):
            if not (child := os.fork()):
                try:
                    sender = start(noise(), lane=lane)
                    sender.send(sender.connect(receiver.address).wait(), id, [0], 4).commit().wait()
                finally:
                    os._exit(0)
            assert receiver.receive(receiver.accept().wait(60), id, [0], 4).wait().tokens == range(4)
            os.waitpid(child, 0)


def test_a_path_too_narrow_for_quic_is_named():
    program = f"""
        import subprocess, numpy, kvfabric
        subprocess.run("ip link set lo mtu 1200 up".split(), check=True)
        kvfabric.Fabric(numpy.zeros({SHAPE}, "f"), axes="{AXES}", model="m").connect("127.0.0.1:9").wait()
    """
    alone = ["unshare", "--map-root-user", "--net"]
    if not os.environ.get("CI") and subprocess.run([*alone, "true"]).returncode:
        pytest.skip("this user cannot make a network namespace")
    done = subprocess.run([*alone, sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert "has an MTU of 1200, but QUIC needs 1228" in done.stderr
