"""Blocking, polling and asyncio use."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import Pair, noise, start

import kvfabric


@pytest.mark.parametrize("lane", ["shm", "tcp", "quic"])
def test_only_the_missing_tokens_land_and_with_the_note(lane):
    pair = Pair(lane=lane)
    receiving = pair.b.receive(pair.to_a, "request 7", np.array([1, 0, 6]), 10, cached=5)
    sending = pair.a.send(pair.to_b, "request 7", [7, 3], 8)
    sending.release(1, 8)
    sending.extend([7, 3, 2], 10)
    assert not receiving.done()
    sent, received = sending.commit(b"token").wait(), receiving.wait()

    expected = np.zeros_like(pair.target)
    expected[:, 0, :, 1:], expected[:, 6, :, :2] = pair.source[:, 3, :, 1:], pair.source[:, 2, :, :2]
    assert np.array_equal(pair.target, expected)
    assert (received.tokens, received.note, received.lane) == (range(5, 10), b"token", lane)
    assert sent.nbytes == received.nbytes == 5 * pair.a.layout.token_bytes


def test_a_released_layer_lands_before_the_commit_and_no_other_does(pair):
    receiving, sending = pair.b.receive(pair.to_a, 1, [0], 4), pair.a.send(pair.to_b, 1, [0], 4)
    time.sleep(0.01)
    sending.release(2)
    deadline = time.monotonic() + 60
    while not np.array_equal(pair.target[2, 0], pair.source[2, 0]):
        assert time.monotonic() < deadline
    assert not pair.target[:2].any() and not receiving.done()


def test_many_hand_offs_are_awaited_on_one_loop_and_leave_no_descriptor(pair):
    async def one(page):
        receiving = pair.b.receive(pair.to_a, page, [7 - page], 4)
        return (await asyncio.gather(receiving, pair.a.send(pair.to_b, page, [page], 4).commit()))[0].nbytes

    async def all_pages():
        assert (await pair.a.connect(pair.b.address)).alive
        return await asyncio.gather(*map(one, range(8)))

    assert asyncio.run(all_pages()) == [4 * pair.a.layout.token_bytes] * 8
    assert np.array_equal(pair.target, pair.source[:, ::-1])
    assert not kvfabric._loops._by_loop


def test_a_cancelled_task_cancels_its_hand_off_and_the_other_side_hears(pair):
    async def main():
        sending = pair.a.send(pair.to_b, 1, [0], 4)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pair.b.receive(pair.to_a, 1, [0], 4), 0.05)
        with pytest.raises(kvfabric.AbortedError, match="the receiver ended"):
            await sending

    asyncio.run(main())


def test_dropping_a_receive_frees_its_pages_and_tells_the_sender(pair):
    pair.b.receive(pair.to_a, 1, [0], 4)
    with pair.b.receive(pair.to_a, 2, [0], 4) as second:
        assert not second.done()
    with pytest.raises(kvfabric.AbortedError):
        pair.a.send(pair.to_b, 1, [0], 4).commit().wait()


def test_other_threads_run_during_a_wait(pair):
    receiving = pair.b.receive(pair.to_a, 1, [0], 4, timeout=60)
    sender = threading.Timer(0.1, lambda: pair.a.send(pair.to_b, 1, [0], 4).commit().wait())
    with pytest.raises(TimeoutError):
        receiving.wait(0.01)
    sender.start()
    # One native wait, which the timer could never end if it kept the GIL.
    assert receiving._operation.wait(60)
    sender.join()
    assert receiving.wait().tokens == range(4)


def test_ctrl_c_ends_a_wait_and_leaves_the_hand_off_going(pair):
    receiving = pair.b.receive(pair.to_a, 1, [0], 4, timeout=600)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        receiving.wait()
    signal.signal(signal.SIGINT, earlier)
    pair.a.send(pair.to_b, 1, [0], 4).commit().wait()
    assert receiving.wait().tokens == range(4)


def test_an_interpreter_exits_cleanly_with_hand_offs_under_way():
    program = """
import threading
from conftest import Pair
pair = Pair()
receiving, sending = pair.b.receive(pair.to_a, 1, [0], 4), pair.a.send(pair.to_b, 1, [0], 4)
threading.Thread(target=receiving.wait, daemon=True).start()
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_an_error_gives_the_callers_own_id(pair):
    sending = pair.a.offer("request 7", [0], 4)
    with pytest.raises(kvfabric.ArgumentError, match="^hand-off 'request 7' is under way"):
        pair.a.offer("request 7", [1], 4)
    pair.to_a.decline("request 7", "no room")
    with pytest.raises(kvfabric.AbortedError, match="^the receiver ended hand-off 'request 7': no room$"):
        sending.wait()


def test_a_second_receiver_of_a_taken_offer_hears_at_once(pair):
    sending = pair.a.offer("once", [0], 4).commit()
    pair.b.receive([pair.to_a], "once", [0], 4).wait()
    sending.wait()
    with start(noise()) as second, pytest.raises(kvfabric.AbortedError, match="another receiver has taken"):
        second.receive(second.connect(pair.a.address).wait(), "once", [0], 4, timeout=600).wait(60)


def test_a_peer_describes_itself_and_estimates_its_link(pair):
    assert (pair.to_b.address, pair.to_b.layout) == (pair.b.address, pair.b.layout)
    assert pair.a.layout == kvfabric.Layout(range(3), range(2), 8, "f32", 4, 384)
    assert pair.to_b.estimate(1 << 30) > pair.to_b.estimate(0) >= 0
