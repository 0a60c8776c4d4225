"""Turns tensors, buffers and lists of numbers into what the library takes, with no loop over their elements."""

import array
import ctypes
import math
import sys
from typing import Any, NamedTuple

from .. import _abi
from .._errors import InvalidError, LimitError
from .._tensors import Strided, gpu_of, strided_of

MAX_DESCRIPTORS = 1 << 22

_BUFFER_OF_ANY_LAYOUT = 0x11C  # PyBUF_FULL_RO


def memory_of(name: str, value: Any) -> Strided:
    """Describes a tensor, an array or a buffer. While the alias lives, a buffer cannot be resized or closed."""
    if found := strided_of(name, value):
        return found
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise InvalidError(
            f"{name} is a {type(value).__name__}: want a PyTorch tensor, a NumPy array or an open buffer"
        ) from None
    if view.format.lstrip("@=<>!") == "O" or view.suboffsets:
        raise InvalidError(f"{name} holds pointers")
    # ctypes tells the address only of what is writable and contiguous. It is a Py_buffer's first field.
    exported = (ctypes.c_size_t * 16)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), exported, _BUFFER_OF_ANY_LAYOUT)
    address = exported[0]
    ctypes.pythonapi.PyBuffer_Release(exported)
    return Strided(view, "host", address, view.itemsize, view.shape or (), view.strides or (), not view.readonly)


def int64s(name: str, values: Any) -> bytes:
    """Packs a tensor, an array or any iterable of integers."""
    if (found := strided_of(name, values)) is None:
        if isinstance(values, list | tuple) and values and isinstance(values[0], bool):
            raise InvalidError(f"{name} holds booleans: want integers, such as the indices at which a mask is true")
        try:
            return array.array("q", iter(values) if isinstance(values, bytes | bytearray) else values).tobytes()
        except (TypeError, OverflowError) as error:
            raise InvalidError(f"{name} is not a list of 64-bit integers: {error}") from None
    if found.shape == (0,):
        return b""
    _check_integers(name, values)
    if hasattr(values, "astype"):
        return bytes(values.astype("int64", copy=False).tobytes())
    dense = values.cpu().long().contiguous()
    return ctypes.string_at(dense.data_ptr(), 8 * len(dense))


def _check_integers(name: str, values: Any) -> None:
    if len(shape := tuple(values.shape)) != 1 or "int" not in str(values.dtype):
        raise InvalidError(f"{name} has shape {shape} and type {values.dtype}: want one dimension of integers")


class Indices(NamedTuple):
    """64-bit integers, which stay at their address for as long as the owner lives."""

    owner: Any = None
    address: int = 0
    length: int = 0
    on_gpu: bool = False


def indices(name: str, values: Any, gpu: int | None) -> Indices:
    """Copies as little as it can. A tensor on that GPU stays there, as a copy that the current stream makes."""
    if values is None:
        return Indices()
    if (found := strided_of(name, values)) and found.shape != (0,):
        _check_integers(name, values)
        if gpu is not None and gpu_of(found.device) == gpu:
            torch = sys.modules["torch"]
            copy = values.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
            return Indices(copy, copy.data_ptr(), len(copy), True)
        dense = found.device == "host" and found.strides == (8,) and found.address % 8 == 0
        if dense and str(values.dtype) in ("int64", "torch.int64"):
            return Indices(found.alias, found.address, found.shape[0])
    packed = int64s(name, values)
    return Indices(packed, _abi.address(packed), len(packed) // 8)


def runs(view: Strided) -> tuple[int, list[tuple[int, int]]]:
    """Returns the size of a view's longest contiguous runs, and the length and stride of each dimension around them."""
    dimensions = [(view.item_bytes, 1)]
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        inner_length, inner_stride = dimensions[0]
        if stride == inner_length * inner_stride:
            dimensions[0] = (length * inner_length, inner_stride)
        elif length > 1:
            dimensions.insert(0, (length, stride))
    return dimensions[-1][0], dimensions[:-1]


def offsets(first: int, dimensions: list[tuple[int, int]]) -> bytes:
    """Packs the offset of every run, in row-major order."""
    if (count := math.prod(length for length, _ in dimensions)) > MAX_DESCRIPTORS:
        raise LimitError(f"the view has {count} separate runs of bytes, where {MAX_DESCRIPTORS} is the most")
    if (arrays := sys.modules.get("numpy") or sys.modules.get("torch")) is None:
        raise InvalidError("the view runs backwards or has several strides, and NumPy is not imported")
    found = arrays.arange(first, first + 1)
    for length, stride in dimensions:
        found = (found[:, None] + arrays.arange(length) * stride).reshape(-1)
    return int64s("offsets", found)
