"""Takes hold of the caller's tensors, without copying them."""

import ctypes
import sys
from typing import Any, NamedTuple

from . import _native
from ._arguments import count
from .errors import TensorError


def allocate(nbytes: int) -> memoryview:
    """Zeroed host memory that a peer on this host reads at full speed, for `torch.frombuffer` or `numpy.frombuffer`.

    Put all of one fabric's tensors in one allocation. It is freed with the last of them.
    """
    allocation = _native.Allocation(count("the size", nbytes))
    array = (ctypes.c_ubyte * nbytes).from_address(allocation.address())
    array.__dict__["allocation"] = allocation
    return memoryview(array).cast("B")


class Export(NamedTuple):
    capsule: Any
    format: str | None = None
    """Of its elements, if the capsule shows them as plain bytes."""


class Registration:
    """The tensors of one cache or region."""

    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}

    def export_layers(self, cache: Any) -> tuple[list[Export], bool]:
        """A pool's tensors in order, and whether they are K and V in turn."""
        layers = list(cache) if isinstance(cache, list | tuple) else [cache]
        paired = any(isinstance(layer, list | tuple) for layer in layers)
        if paired and not all(isinstance(layer, list | tuple) and len(layer) == 2 for layer in layers):
            raise TensorError("give every layer as a (K, V) pair, or none")
        tensors = [tensor for layer in layers for tensor in layer] if paired else layers
        return [self.export(f"tensor {index}", tensor) for index, tensor in enumerate(tensors)], paired

    def check(self) -> None:
        """PyTorch can free or move a tensor's memory while the tensor lives on."""
        if any(storage.data_ptr() != address for address, storage in self._storages.items()):
            raise TensorError("a tensor's memory has been freed or moved since it was registered; register it anew")

    def forget(self) -> None:
        self._storages = {}

    def export(self, title: str, tensor: Any) -> Export:
        if type(tensor).__name__ == "PyCapsule":
            return Export(tensor)
        if not hasattr(tensor, "__dlpack__"):
            raise TensorError(f"{title} is a {type(tensor).__name__}; give one that supports DLPack")
        try:
            if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
                return self._export_torch(torch, tensor.detach())
            try:
                return Export(tensor.__dlpack__(max_version=(1, 0), copy=False))
            except TypeError:
                return Export(tensor.__dlpack__())
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TensorError(f"{title} cannot be shared: {error}") from error

    def _export_torch(self, torch: Any, tensor: Any) -> Export:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"it is on {tensor.device}; use the host or a CUDA device")
        last = tensor.storage_offset() + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if storage.nbytes() < (last + 1) * size:
            raise ValueError("its memory has been freed")
        if tensor.device.type == "cpu" and "numpy" in sys.modules:
            # PyTorch refuses to resize memory that NumPy has seen.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        self._storages[storage.data_ptr()] = storage
        # Not `__dlpack__`, which refuses a tensor on any GPU but the current one.
        if size > 1:
            return Export(torch.utils.dlpack.to_dlpack(tensor))
        return Export(torch.utils.dlpack.to_dlpack(tensor.view(torch.uint8)), str(tensor.dtype).removeprefix("torch."))
