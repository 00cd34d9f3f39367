"""A hybrid model's whole state in one hand-off: attention's K and V, a recurrent state, and the last logits."""

import numpy as np

from kvfabric import Fabric, Group, Plane

PAGES, SLOTS, BLOCK_TOKENS = 8, 4, 16


def describe() -> dict[str, Group]:
    keys = np.zeros((PAGES, BLOCK_TOKENS, 2, 192), np.float16)
    values = np.zeros((PAGES, BLOCK_TOKENS, 2, 128), np.float16)
    state = np.zeros((SLOTS, 8, 64, 16), np.float32)
    logits = np.zeros((SLOTS, 50_000), np.float32)
    return {
        "attention": Group({"1": {"k": Plane(keys, "BNHD"), "v": Plane(values, "BNHD")}}),
        "recurrent": Group({"0": {"state": Plane(state, "SHDD")}, "head": {"logits": Plane(logits, "SD")}}),
    }


with (
    Fabric(describe(), model="my-model", listen="127.0.0.1:0") as prefill,
    Fabric(describe(), model="my-model") as decode,
):
    sending = prefill.offer("request-7", {"attention": [5, 2], "recurrent": [3]}, tokens=20)
    peer = decode.connect(str(prefill.address)).wait()
    receiving = decode.receive(peer, "request-7", {"attention": [0, 7], "recurrent": [1]}, tokens=20)
    for layer in ("0", "1", "head"):
        # The model writes the layer here.
        sending.release(layer)
    sending.commit().wait()
    report = receiving.wait()
    print(f"{report.nbytes} bytes landed by {report.lane}")
