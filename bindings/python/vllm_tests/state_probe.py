"""A vLLM worker extension that logs a digest of each recurrent state, as vLLM's own layers see it."""

import hashlib

import torch

from kvfabric.vllm._receiver import Receiver
from kvfabric.vllm._sender import Sender


class Probe:
    """vLLM imports this module for the class's sake."""


def log_states(event, cache, groups):
    for layer in cache.layers:
        if layer.group.is_slot:
            (block,) = groups[layer.group.index].ids
            for index, states in enumerate(layer.module.kv_cache):
                bits = states[block].contiguous().view(-1).view(torch.uint8).numpy()
                print(f"{event} {layer.name} {index} {bits.any()} {hashlib.sha256(bits).hexdigest()}", flush=True)


def begin_step(sender, orders, plain=Sender.begin_step):
    # The step before has ended by now, and the offer still holds its blocks.
    for chunk in getattr(sender, "last_chunks", ()):
        log_states("computed", sender.cache, chunk.groups)
    sender.last_chunks = [chunk for chunk in orders.chunks if chunk.note]
    plain(sender, orders)


def land(receiver, load, reports, plain=Receiver.land):
    plain(receiver, load, reports)
    log_states("landed", receiver.caches[0], load.groups)


Sender.begin_step = begin_step
Receiver.land = land
