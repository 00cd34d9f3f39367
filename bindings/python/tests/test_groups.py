"""A request's whole state under one id, against plain indexing."""

import numpy as np
import pytest
from conftest import noise, start

import kvfabric
from kvfabric import ArgumentError, Group, MismatchError, Plane, Stripe, Table, TensorError

TOKENS = 21


def fabric(groups, **options):
    return start(groups, None, **options)


class Rank:
    """Heads `heads` of a hybrid model with 4, in pages of `block` tokens."""

    def __init__(self, heads, block, seed=None):
        def tensor(*shape):
            return np.zeros(shape, np.float32) if seed is None else noise(shape, seed + len(shape) + shape[-1])

        count = len(heads)
        self.kv = tensor(8, count, block, 10)
        self.scales = tensor(8, block, count)
        self.index = tensor(8, block // 2, 3)
        self.window = tensor(8, block, count, 2)
        self.packed = tensor(8, count, 5, 7)
        self.conv = tensor(3, 3, 2 * count)
        self.logits = tensor(3, 50_000)
        share = {"first_head": heads.start}
        copies = {"replicas": 4 // count}
        attention = {
            "0": {
                "k": Plane(self.kv[..., :6], "BHND", **share),
                "v": Plane(self.kv[..., 6:], "BHND", **share),
                "scale": Plane(self.scales, "BNH", **share),
            },
            "0.indexer": {"keys": Plane(self.index, "BND", **copies)},
        }
        state = {
            "3": {"conv": Plane(self.conv, "SNH", first_head=2 * heads.start)},
            "head": {"logits": Plane(self.logits, "SD", **copies)},
        }
        groups = {
            "attention": Group(attention),
            "window": Group({"1": {"kv": Plane(self.window, "BNHD", **share)}}),
            "packed": Group({"2": {"kv": Plane(self.packed, "BHDD", dtype="my fp4", **share)}}, block_tokens=8),
            "state": Group(state),
        }
        self.fabric = fabric(groups)


def by_token(tensor, pages, axis=1):
    return np.concatenate(np.moveaxis(tensor[pages], axis, 1))


@pytest.mark.parametrize("lane", ["shm", "tcp", "quic"])
def test_two_ranks_fill_one_with_every_kind_in_chunks(lane, monkeypatch):
    monkeypatch.setenv("KVFABRIC_LANE", lane)
    senders = [Rank(range(0, 2), 4, seed=1), Rank(range(2, 4), 4, seed=2)]
    senders[1].index[...], senders[1].logits[...] = senders[0].index, senders[0].logits
    receiver = Rank(range(4), 6)
    ours, theirs = [7, 0, 3, 1, 6, 2], [4, 2, 5, 0]
    peers = receiver.fabric.connect_ranks([rank.fabric.address for rank in senders]).wait()
    window = Table(theirs, start=6, needed=range(14, TOKENS))
    tables = {"attention": theirs, "window": window, "packed": theirs, "state": [2]}
    receiving = receiver.fabric.receive(peers, "a", tables, TOKENS, cached=6)
    sendings = [rank.fabric.offer("a", {"attention": ours[:3], "packed": ours}, 11) for rank in senders]
    for sending in sendings:
        sending.release("0", 11)
        sending.release("2", 11)
        sending.extend({"attention": ours, "window": Table(ours, start=12), "packed": ours, "state": [1]}, TOKENS)
        sending.commit()
    report = receiving.wait()

    def sent(name, axis, heads):
        return np.concatenate([by_token(getattr(rank, name), ours, axis) for rank in senders], heads)

    assert report.groups["window"] == range(12, TOKENS) and report.tokens == range(6, TOKENS)
    assert report.rails == {lane: report.nbytes} and report.nbytes == sum(each.wait().nbytes for each in sendings)
    assert np.array_equal(by_token(receiver.kv, theirs, 2)[6:TOKENS], sent("kv", 2, 1)[6:TOKENS])
    assert not by_token(receiver.kv, theirs, 2)[np.r_[:6, TOKENS:24]].any()
    assert np.array_equal(by_token(receiver.scales, theirs)[6:TOKENS], sent("scales", 1, 1)[6:TOKENS])
    assert np.array_equal(by_token(receiver.index, theirs)[3:11], by_token(senders[0].index, ours)[3:11])
    assert np.array_equal(by_token(receiver.window, theirs)[12:TOKENS], sent("window", 1, 1)[12:TOKENS])
    assert np.array_equal(receiver.packed[theirs[:3]], np.concatenate([rank.packed[ours[:3]] for rank in senders], 1))
    assert np.array_equal(receiver.conv[2], np.concatenate([rank.conv[1] for rank in senders], 1))
    assert np.array_equal(receiver.logits[2], senders[0].logits[1]) and not receiver.logits[:2].any()
    assert sum(peer.rails[0].received_nbytes for peer in peers) == report.nbytes


def test_context_parallel_ranks_each_take_their_turns():
    source = noise((8, 4, 2))
    targets = [np.zeros((3, 4, 2), np.float32) for _ in range(3)]
    with fabric({"g": Group({"0": {"kv": Plane(source, "BND")}})}) as sender:
        sending = sender.offer(1, {"g": range(8)}, 29).commit()
        for rank, target in enumerate(targets):
            with fabric({"g": Group({"0": {"kv": Plane(target, "BND")}}, stripe=Stripe(2, 3, rank))}) as receiver:
                receiver.receive(receiver.connect_ranks([sender.address]).wait(), 1, {"g": range(3)}, 29).wait()
            own = [token for token in range(29) if token // 2 % 3 == rank]
            assert np.array_equal(target.reshape(-1, 2)[: len(own)], source.reshape(-1, 2)[own])
        assert sending.wait().nbytes == 29 * 8


def one_plane(tensor=None, axes="BND", block_tokens=None, **more):
    return {
        "g": Group(
            {"0": {"k": Plane(noise((4, 4, 8)) if tensor is None else tensor, axes, **more)}}, block_tokens=block_tokens
        )
    }


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ({}, "no group"),
        ({"g": Group({})}, "has no layer"),
        ({"g": Group({"0": {}})}, "one or more planes"),
        ({"g": Group({"0": {"k": noise()}})}, "kvfabric.Plane"),
        ({"g": noise()}, "kvfabric.Group"),
        (one_plane(axes="BXD"), 'plane "k" of layer "0" has the axes'),
        (one_plane(axes="BNHD"), "has the shape"),
        (one_plane(axes="BHD"), "needs a block size"),
        (one_plane(axes="SND", block_tokens=4), "give no block size"),
        (one_plane(block_tokens=6), "4 rows for 6 tokens"),
        (one_plane(noise((4, 4, 8))[..., ::2]), "must be contiguous"),
        (one_plane(dtype="bf16"), "4 bytes, which are no bf16"),
        (one_plane(dtype="é"), "no element format"),
        (one_plane(replicas=0), "replica count is 0"),
        ({"g": Group({"0": {"k": Plane(noise((4, 4)), "BN"), "v": Plane(noise((5, 4)), "BN")}})}, "in its pages"),
        ({"g": Group(dict.fromkeys("01", {"k": Plane(noise((4, 4)), "BN")}))}, "shares memory"),
    ],
)
def test_a_description_that_cannot_work(groups, cause):
    with pytest.raises(TensorError, match=cause):
        fabric(groups)


def test_calls_that_do_not_fit_the_groups():
    with fabric(one_plane()) as ours, fabric(one_plane()) as theirs:
        peer = ours.connect(theirs.address).wait()
        for call, cause in [
            (lambda: start(one_plane(), "BND"), "axes is for plain tensors"),
            (lambda: ours.offer(1, [0], 4), "a page table for each"),
            (lambda: ours.offer(1, {"h": [0]}, 4), r"the groups are \['g'\]"),
            (lambda: ours.receive(peer, 1, {}, 4), "the groups are"),
            (lambda: ours.receive(peer, 1, {"g": [9]}, 4), 'in group "g", page 9 is out of range'),
            (lambda: ours.receive(peer, 1, {"g": [0]}, 5), "token count"),
            (lambda: ours.receive(peer, 1, {"g": Table([0], needed=range(9))}, 4), "needed positions"),
            (lambda: ours.offer(1, {"g": [0]}, 4).release("7"), "no layer named '7'"),
            (lambda: ours.offer(2, {"g": [0]}, 4).release(0), "go by name"),
            (lambda: ours.offer(3, {"g": 0}, 4), "must be a list"),
            (lambda: ours.receive(peer, 1, {"g": Table([0], needed=(0, 4))}, 4), "must be a range"),
            (lambda: fabric({"g": Group(one_plane()["g"].layers, stripe=(4, 2))}), "kvfabric.Stripe"),
        ]:
            with pytest.raises(ArgumentError, match=cause):
                call()
        sending = theirs.offer("short", {"g": [0]}, 3).commit()
        with pytest.raises(kvfabric.AbortedError, match="has tokens 0..3"):
            ours.receive(peer, "short", {"g": [0]}, 4).wait()
        with pytest.raises(MismatchError, match="hand-off 'short' cannot be whole"):
            sending.wait()


def test_a_slot_moves_after_a_whole_prefix_hit_and_needs_its_token_count():
    source, target = noise((3, 8)), np.zeros((3, 8), np.float32)
    with fabric(one_plane(source, "SD")) as sender, fabric(one_plane(target, "SD")) as receiver:
        peer = receiver.connect(sender.address).wait()
        sending = sender.offer(1, {"g": [2]}, 20).commit()
        for table, cause in [(Table([1], tokens=0), "no token count"), ([0, 1], "2 slots"), ([], "0 slots")]:
            with pytest.raises(ArgumentError, match=cause):
                receiver.receive(peer, 1, {"g": table}, 20)
        assert receiver.receive(peer, 1, {"g": [1]}, 20, cached=20).wait().nbytes == sending.wait().nbytes == 32
    assert np.array_equal(target[1], source[2])


@pytest.mark.parametrize("as_pool", [False, True])
def test_heads_that_one_rank_has_taken_are_refused_to_the_next(as_pool):
    def rank(heads, first_head=0):
        tensor = noise((4, 4, heads, 8))
        if as_pool:
            return start([tensor], "BNHD", first_head=first_head)
        return fabric(one_plane(tensor, "BNHD", first_head=first_head))

    pages = [0] if as_pool else {"g": [0]}
    with rank(4) as sender:

        def take(heads, first_head):
            with rank(heads, first_head) as receiver:
                return receiver.receive(receiver.connect_ranks([sender.address]).wait(), 1, pages, 4).wait().nbytes

        sending = sender.offer(1, pages, 4).commit()
        first_half = take(2, 0)
        for heads, first_head in [(2, 0), (1, 1)]:
            with pytest.raises(kvfabric.AbortedError, match=f"another receiver has taken heads {first_head}..2"):
                take(heads, first_head)
        assert first_half + take(2, 2) == sending.wait().nbytes == 4 * 4 * 8 * 4
