from __future__ import annotations

import ctypes
import importlib
import mmap
import os
from typing import Any

from .. import _abi
from .._errors import Error, InvalidError
from .._library import library
from .._lifetime import RegionCloser, when_dropped
from .._tensors import Strided, gpu_of, pages_in
from ._arrays import memory_of, offsets, runs
from ._span import Key, Span, Spannable

_MREMAP_MAYMOVE = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mremap.restype = ctypes.c_ssize_t


class Region(Spannable):
    """Registered memory or a registered file. An Agent makes one.

    It keeps its tensor alive. Dropped, it is closed in the background, so keep it for as long as peers use its key.
    """

    key: Key

    def __init__(self, agent: object, raw: _abi.Region, memory: Strided | None, allocated: bool = False) -> None:
        self.key = Key._known(raw.key, raw.bytes)
        self._closer = RegionCloser(self, raw.handle, agent, memory)
        self._allocated = _map_again(raw.address, raw.bytes) if allocated else None
        if allocated:
            memory = memory_of("the region", self._allocated)
        # Without the alias, which only the closer may keep.
        self._memory = memory and memory._replace(alias=None)
        self._gpu = gpu_of(memory.device) if memory and raw.bytes else None
        self._writable = memory is None or memory.writable

    @property
    def size(self) -> int:
        return self.key.size

    def _span(self, *geometry: Any) -> Span:
        return Span(self.key, self, *geometry)

    def pages(self, view: Any = None) -> Span:
        """Returns a descriptor for each `tensor[i]`, of the registered tensor or of a view of it.

        A page has to be dense, and is moved as it lies in memory. Pages may lie any distance apart.
        """
        found, offset = self._locate(view)
        pages = pages_in("the tensor", found)
        return self.span(offset, pages.page_bytes, count=pages.blocks, stride=pages.stride)

    def span_of(self, view: Any) -> Span:
        """Returns the elements of any view of the region, such as `tensor[2:, :, ::2]`, in row-major order."""
        found, offset = self._locate(view)
        if 0 in found.shape:
            return self.span(0, 0)
        size, dimensions = runs(found)
        if not dimensions:
            return self.span(offset, size)
        if len(dimensions) == 1 and dimensions[0][1] >= size:
            return self.span(offset, size, count=dimensions[0][0], stride=dimensions[0][1])
        starts = offsets(offset, dimensions)
        return self._span(0, size, 1, len(starts) // 8, starts)

    def _locate(self, view: Any) -> tuple[Strided, int]:
        """Returns a view, and the offset of its first element."""
        if (own := self._memory) is None:
            raise InvalidError("the region is a file, and has no tensor: use span or ranges")
        found = own if view is None else memory_of("the view", view)
        offset = found.address - own.address
        reaches = [(length - 1) * stride for length, stride in zip(found.shape, found.strides, strict=True)]
        start = offset + sum(reach for reach in reaches if reach < 0)
        end = offset + sum(reach for reach in reaches if reach > 0) + found.item_bytes
        if 0 not in found.shape and (found.device != own.device or start < 0 or end > self.size):
            raise InvalidError(
                f"the view of shape {found.shape} on {found.device} is not within the region's memory: "
                "indexing with a list, reshape and contiguous can make a copy"
            )
        return found, offset

    def memory(self) -> memoryview:
        """Returns the bytes of a region from Agent.alloc. They stay valid for as long as anything refers to them."""
        if self._allocated is None:
            raise InvalidError("the region is not from Agent.alloc, or is closed")
        if not self.size:
            return memoryview(bytearray())
        library()  # A forked child may lack the mapping.
        # The caller's views are the caller's in a forked child too, where they would otherwise crash it.
        _libc.madvise(self._allocated, ctypes.c_size_t(self.size), mmap.MADV_DOFORK)
        return memoryview(self._allocated).cast("B")

    def tensor(self, dtype: Any = None) -> Any:
        """Is memory as a PyTorch tensor of one dimension, by default of uint8."""
        torch = importlib.import_module("torch")
        memory, dtype = self.memory(), dtype or torch.uint8
        return torch.frombuffer(memory, dtype=dtype) if memory else torch.empty(0, dtype=dtype)

    def close(self, timeout: float | None = None) -> None:
        """Makes the key stale, cancels the requests that use it, and returns once nothing can touch the memory.

        A stopped peer that has mapped the memory can still write to it. Then this raises DeadlineError after
        `timeout` seconds, by default the agent's, and the region keeps its tensor until the peer resumes or dies.
        """
        self._closer.close(_abi.limit("timeout", timeout))
        self._allocated = None

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidError("a Region cannot leave its process: send its key, or a span of it")

    def __repr__(self) -> str:
        return f"<Region of {self.size} bytes on {self._memory.device if self._memory else 'a file'}: {self.key}>"


def _map_again(address: int, size: int) -> ctypes.Array[ctypes.c_uint8]:
    """Returns a second mapping of shared memory. The library ends its own with the region, whatever views remain."""
    if size == 0:
        return (ctypes.c_uint8 * 0)()
    length = ctypes.c_size_t(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
    mapped = _libc.mremap(ctypes.c_void_p(address), ctypes.c_size_t(0), length, _MREMAP_MAYMOVE)
    if mapped == -1:
        raise Error(f"mapping {size} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
    memory = (ctypes.c_uint8 * size).from_address(mapped)
    when_dropped(memory, _libc.munmap, ctypes.c_void_p(mapped), length)
    return memory
