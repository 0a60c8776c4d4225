from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _abi
from ._errors import InvalidError
from ._identity import NO_KEY
from ._job import Job
from ._library import library, run_task
from ._lifetime import Closer
from ._tensors import Layout, gpu_of, raw_stream


@dataclass(frozen=True, slots=True)
class Chunk:
    """Says which blocks hold a chunk, or are to receive it. With several groups, list it once for each."""

    key: bytes
    blocks: Sequence[int]
    """The ids of the chunk's blocks, in order. A store needs all of them."""
    parent: bytes = NO_KEY
    """The key of the chunk before this one. Eviction takes a chunk before its parent."""
    group: int = 0
    first_block: int = 0
    """Lets a load take part of a chunk: blocks[0] receives the chunk's block of this number."""

    def __reduce__(self) -> tuple[Any, ...]:
        # An engine pickles each step's chunks for its ranks, and a dataclass's own way is several times slower.
        return type(self), (self.key, self.blocks, self.parent, self.group, self.first_block)


class Worker:
    """Stores and loads the blocks of one rank. Namespace.attach makes one."""

    device: str
    """Where the tensors are: "host" or "cuda:N"."""

    def __init__(self, namespace: object, handle: int, layout: Layout) -> None:
        self.device = layout.device
        self._gpu = gpu_of(self.device)
        self._handle = handle
        self._closer = Closer(self, handle, namespace, layout)

    def store(self, chunks: Sequence[Chunk], *, wait: bool = False, stream: Any = None) -> Job:
        """Starts copying chunks into the cache, and returns at once. The blocks must not change until it is done.

        Only a caller's mistake raises here. Every other failure is in the job's results.

        Args:
            wait: waits for a slow directory, or for room. Without it, what does not fit is dropped and reported.
            stream: the job follows the work that this torch.cuda.Stream holds now. The default is the current one.
        """
        return self._submit(library().store, chunks, wait, stream)

    def load(self, chunks: Sequence[Chunk], *, stream: Any = None) -> Job:
        """Starts copying chunks into their blocks, and is otherwise like store.

        The blocks of a chunk that failed may hold anything, and have to be recomputed.
        """
        return self._submit(library().load, chunks, False, stream)

    def _submit(self, start: Callable[..., int], chunks: Sequence[Chunk], wait: bool, stream: Any) -> Job:
        packed, blocks, block_count = _pack(chunks)
        request = _abi.REQUEST.pack(
            _abi.REQUEST.size,
            _abi.address(packed),
            len(chunks),
            _abi.address(blocks),
            block_count,
            raw_stream(self._gpu, stream),
            0,
            wait,
        )
        return Job(self, library().create(start, self._handle, request), len(chunks))

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until the whole arena is page-locked. Jobs work before that, but more slowly."""
        run_task(library().ready, self._handle, timeout, "the arena is not page-locked")

    def close(self) -> None:
        """Cancels the worker's jobs, and returns once nothing can touch its tensors. Later calls do nothing."""
        self._closer.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _pack(chunks: Sequence[Chunk]) -> tuple[bytes, bytes, int]:
    """Returns the chunks and their block ids as C arrays, and the number of ids."""
    pack, size, key_bytes = _abi.CHUNK.pack, _abi.CHUNK.size, _abi.KEY_BYTES
    packed = []
    ids: list[int] = []
    try:
        for chunk in chunks:
            key, parent, blocks = chunk.key, chunk.parent, chunk.blocks
            if len(key) != key_bytes or len(parent) != key_bytes:
                raise ValueError("a key has the wrong length")
            packed.append(pack(size, key, parent, chunk.group, chunk.first_block, len(blocks)))
            ids.extend(blocks)
        return b"".join(packed), struct.Struct(f"{len(ids)}i").pack(*ids), len(ids)
    except (AttributeError, TypeError, ValueError, OverflowError, struct.error) as error:
        _explain(chunks)
        raise InvalidError(f"the chunks cannot be read: {error}") from None


def _explain(chunks: Sequence[Chunk]) -> None:
    if isinstance(chunks, Chunk):
        raise InvalidError("chunks is one Chunk: want a list of them") from None
    for number, chunk in enumerate(chunks):
        if not isinstance(chunk, Chunk):
            raise InvalidError(f"chunk {number} is a {type(chunk).__name__}: want a Chunk") from None
        _abi.check_key(f"chunk {number}: its key", chunk.key)
        _abi.check_key(f"chunk {number}: its parent", chunk.parent)
        _abi.integer(f"chunk {number}: its group", chunk.group, ctypes.c_int32)
        _abi.integer(f"chunk {number}: its first_block", chunk.first_block, ctypes.c_int32)
        if not hasattr(chunk.blocks, "__len__"):
            raise InvalidError(f"chunk {number}: its blocks are {chunk.blocks!r}: want a list of ids") from None
        _abi.integers(f"chunk {number}: a block id", chunk.blocks, ctypes.c_int32)
