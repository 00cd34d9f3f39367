"""Tensors of every arrangement, against plain indexing."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from conftest import hand_off, need, noise, start

import kvfabric

LAYERS, TOKENS, HEADS, DIM = 2, 24, 3, 4


def arranged(name, block):
    """A cache of zeros, its axes, and a view of it as [layer][K or V][page][token][head][element]."""
    sizes = dict(zip("L2BNHD", (LAYERS, 2, TOKENS // block, block, HEADS, DIM), strict=True))

    def tensor(order, padding=0):
        memory = np.zeros([sizes[axis] + padding for axis in order], np.float32)
        memory = memory[tuple(slice(sizes[axis]) for axis in order)]
        return memory, memory.transpose([order.index(axis) for axis in "L2BNHD"])

    if name == "pairs":
        plain = tensor("2LBHND")[1]
        return [(k, v) for k, v in plain], "BNHD", plain
    if name == "fused":
        memory, plain = tensor("LBNH2D")
        return list(memory.reshape(*memory.shape[:4], -1).transpose(0, 1, 3, 2, 4)), "BHNC", plain
    if name == "padded":
        memory, plain = tensor("LB2NHD", padding=1)
        return list(memory), "B2NHD", plain
    memory, plain = tensor(name)
    return memory, name, plain


ARRANGEMENTS = ["L2BNHD", "LB2HND", "BL2NHD", "LBH2ND", "LHBN2D", "pairs", "fused", "padded"]


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(ARRANGEMENTS, repeat=2)))
def test_any_arrangement_fills_any_other(ours, theirs):
    (cache, axes, source), (other, other_axes, target) = arranged(ours, 4), arranged(theirs, 6)
    source[...] = noise(source.shape)
    source_pages, target_pages = [5, 0, 1, 3, 2], [3, 0, 1]
    with start(cache, axes) as sender, start(other, other_axes) as receiver:
        hand_off(sender, receiver, source_pages, target_pages, 17)
    expected = np.zeros_like(target)
    for token in range(17):
        expected[:, :, target_pages[token // 6], token % 6] = source[:, :, source_pages[token // 4], token % 4]
    assert np.array_equal(target, expected)


def test_a_latent_cache_moves_between_block_sizes():
    source, target = noise((2, 4, 16, 576)), np.zeros((2, 2, 32, 576), np.float32)
    with start(list(source), "BND") as sender, start(list(target), "BND") as receiver:
        assert hand_off(sender, receiver, range(4), range(2), 64).nbytes == source.nbytes
    assert np.array_equal(source.ravel(), target.ravel())


def test_allocated_memory_is_mapped_by_the_peer_and_outlives_its_tensor():
    source = np.frombuffer(kvfabric.allocate(4096), np.float32).reshape(4, 4, 64)
    source[...], target = noise(source.shape), np.zeros_like(source)
    with start(source, "BND") as sender, start(target, "BND") as receiver:
        del source
        hand_off(sender, receiver, range(4), range(4), 16)
        assert "read-only mapping" in sender.accept().wait().description
    assert np.array_equal(target, noise(target.shape))


def test_a_tensor_is_kept_while_registered_and_let_go_at_close():
    tensor = noise()
    watched, fabric = weakref.ref(tensor), start(tensor)
    peer = fabric.connect((other := start(noise())).address).wait()
    receiving = fabric.receive(peer, 1, [0], 4)
    del tensor
    gc.collect()
    assert watched() is not None
    fabric.close()
    assert watched() is None and receiving.done()
    other.close()


@pytest.mark.parametrize("other", ["float8_e5m2", "float8_e4m3fnuz", "int8", "uint8"])
@pytest.mark.parametrize("dtype", [None, "fp8"])
def test_two_8_bit_formats_are_refused_by_name(other, dtype):
    torch = need("torch")
    source, target = (torch.zeros(2, 4, 8).to(getattr(torch, name)) for name in ("float8_e4m3fn", other))
    cause = rf"\({other} here, float8_e4m3fn there\)"
    with start(source, "BND", dtype=dtype) as sender, start(target, "BND") as receiver:
        assert (sender.layout.dtype, sender.layout.format) == ("fp8", "float8_e4m3fn")
        with pytest.raises(kvfabric.MismatchError, match=cause):
            receiver.connect(sender.address).wait()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_pytorch_fills_numpy_bit_for_bit(dtype):
    torch = need("torch")
    source = torch.nn.Parameter(torch.randn(4, 4, 64).to(getattr(torch, dtype)))
    bits = source.detach().view(torch.int16 if source.element_size() == 2 else torch.int8).numpy()
    target = np.zeros_like(bits)
    with start(source, "BND") as sender, start(target, "BND", dtype=sender.layout.dtype) as receiver:
        hand_off(sender, receiver, torch.arange(4), range(4), 16)
    assert np.array_equal(target, bits)
