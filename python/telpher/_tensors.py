"""Finds the pages of PyTorch tensors and NumPy arrays, and imports neither library."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ._errors import InvalidError

Tensors = Sequence[Any] | Mapping[str, Any]


class Pages(NamedTuple):
    # An alias keeps the memory even if the caller points the tensor itself elsewhere.
    alias: Any
    device: str
    address: int
    blocks: int
    page_bytes: int
    stride: int


def page_bytes(tensor: Any) -> int:
    """Returns the size of `tensor[i]`, which is what a Group needs to know of a tensor."""
    return pages_of("the tensor", tensor).page_bytes


class Strided(NamedTuple):
    """Where a tensor's elements are. Strides are in bytes."""

    alias: Any
    device: str
    address: int
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool

    def describe(self, name: str) -> str:
        return f"{name} has shape {self.shape} and strides {self.strides} in bytes"

    def dense_bytes(self, first: int) -> int | None:
        """Returns the size of the dimensions from `first` on, which may lie in any order, unless they leave a gap."""
        size = self.item_bytes
        for stride, length in sorted(zip(self.strides[first:], self.shape[first:], strict=True)):
            if length > 1 and stride != size:
                return None
            size *= length
        return size


def strided_of(name: str, tensor: Any) -> Strided | None:
    """Returns None for what is neither a PyTorch tensor nor a NumPy array."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
            raise InvalidError(f"{name} is {tensor.layout} on {tensor.device}: want a strided tensor on cpu or cuda")
        device, item_bytes = str(tensor.device) if tensor.is_cuda else "host", tensor.element_size()
        strides = tuple(stride * item_bytes for stride in tensor.stride())
        return Strided(tensor.detach(), device, tensor.data_ptr(), item_bytes, tuple(tensor.shape), strides, True)
    if numpy and isinstance(tensor, numpy.ndarray):
        if tensor.dtype.hasobject:
            raise InvalidError(f"{name} holds Python objects")
        address, writable = tensor.ctypes.data, tensor.flags.writeable
        return Strided(tensor.view(), "host", address, tensor.itemsize, tensor.shape, tensor.strides, writable)
    return None


def gpu_of(device: str) -> int | None:
    return None if device == "host" else int(device.removeprefix("cuda:"))


def raw_stream(gpu: int | None, stream: Any) -> int:
    """Returns the CUDA stream of a torch.cuda.Stream, or else the current one. The host has none."""
    if stream is None:
        # Triton asks this way too. torch.cuda.current_stream would build a Stream for every submit.
        return 0 if gpu is None else int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))
    if gpu is None or not hasattr(stream, "cuda_stream"):
        raise InvalidError(f"stream is {stream!r}, which is no stream of {'host' if gpu is None else f'cuda:{gpu}'}")
    return int(stream.cuda_stream)


def writable(name: str, tensor: Any) -> Strided:
    if (found := strided_of(name, tensor)) is None:
        raise InvalidError(f"{name} is a {type(tensor).__name__}: want a PyTorch tensor or a NumPy array")
    if not found.writable:
        raise InvalidError(f"{name} is read-only")
    return found


def pages_of(name: str, tensor: Any) -> Pages:
    return pages_in(name, writable(name, tensor))


def pages_in(name: str, tensor: Strided) -> Pages:
    shape, strides = tensor.shape, tensor.strides
    if not shape or 0 in shape:
        raise InvalidError(f"{name} has shape {shape}: want at least one block along its first dimension")
    described = tensor.describe(name)
    if (size := tensor.dense_bytes(1)) is None:
        raise InvalidError(f"{described}, so its pages are not dense: pass each dense part as a tensor of its own")
    if shape[0] > 1 and strides[0] < size:
        raise InvalidError(f"{described}, so its pages overlap or run backwards")
    return Pages(tensor.alias, tensor.device, tensor.address, shape[0], size, strides[0] if shape[0] > 1 else size)
