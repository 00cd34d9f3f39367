"""An SGLang plug-in that lets its hierarchical cache run on the CPU, by standing in for CUDA's copies and events."""

import torch


class Done:
    """An event or a stream, on which everything has happened already."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    def elapsed_time(self, _):
        return 0.0

    def nothing(self, *_, **__):
        pass

    record = wait = synchronize = wait_event = wait_stream = nothing


def layer_of(pool, part, layer):
    """`[token, head, element]` in the host pool."""
    return pool.kv_buffer[part, layer] if pool.layout == "layer_first" else pool.kv_buffer[part, :, layer]


def to_host(pool, _, host_indices, device_indices, *__, **___):
    for part, buffers in enumerate([pool.device_k_buffers, pool.device_v_buffers]):
        for layer, buffer in enumerate(buffers):
            layer_of(pool, part, layer)[host_indices] = buffer[device_indices]


def to_device(pool, _, host_indices, device_indices, layer, *__, **___):
    for part, buffers in enumerate([pool.device_k_buffers, pool.device_v_buffers]):
        buffers[layer][device_indices] = layer_of(pool, part, layer)[host_indices]


def register():
    torch.cpu.Event = torch.cpu.Stream = torch.cpu.current_stream = Done
    from sglang.srt.mem_cache.pool_host import common, mha

    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)
    mha.MHATokenToKVPoolHost.backup_from_device_all_layer = to_host
    mha.MHATokenToKVPoolHost.load_to_device_per_layer = to_device
