"""The memory that link probes are written from and into. It holds only zeros, and is the fabric's only region."""

import contextlib
from typing import Any

import torch

from .._fabric import Fabric
from .._regions import Segment
from .._tensors import allocate

NBYTES = 2 << 20
FENCE = "probe"


class Scratch:
    """Make it before the fabric has peers, since a new region has most lanes opened anew."""

    def __init__(self, fabric: Fabric, device: Any) -> None:
        with contextlib.ExitStack() as undo:
            if device.type == "cuda":
                self.address = allocate_on_gpu(device.index, undo)
                memory: Any = Segment(self.address, NBYTES, device.index)
            else:
                memory = torch.frombuffer(allocate(NBYTES), dtype=torch.uint8)
                self.address = memory.data_ptr()
            undo.enter_context(fabric.register(memory))
            undo.enter_context(fabric.admit_writes(FENCE))
            self.undo = undo.pop_all()

    def close(self) -> None:
        self.undo.close()


def allocate_on_gpu(ordinal: int, undo: contextlib.ExitStack) -> int:
    """PyTorch's allocator may give virtual memory, one region of which would cost the fabric `cuda-ipc` and RDMA."""
    from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

    runtime = CudaRTLibrary()
    with torch.cuda.device(ordinal):
        pointer = runtime.cudaMalloc(NBYTES)
        undo.callback(runtime.cudaFree, pointer)
        runtime.cudaMemset(pointer, 0, NBYTES)
        runtime.cudaDeviceSynchronize()
    return int(pointer.value)
