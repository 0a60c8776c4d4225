from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import _abi
from ._errors import InvalidError
from ._identity import NO_KEY
from ._job import Job
from ._layout import Layout
from ._library import library, run_task
from ._lifetime import Closer
from ._tenants import NO_TENANT
from ._tensors import gpu_of, raw_stream


@dataclass(frozen=True, slots=True)
class Chunk:
    """Says which blocks hold a chunk, or are to receive it. With several groups, list it once for each.

    Args:
        blocks: the ids of the chunk's blocks, in order. A store needs all that have its rows. A list is read fastest.
        parent: the key of the chunk before this one. Eviction takes a chunk before its parent.
        first_block: lets a load take part of a chunk: blocks[0] receives the chunk's block of this number.
        rows: unless 0, the chunk is a short one of so many rows, and no later row is read or written. An opaque
            group's rows are its blocks. A store and its loads have to agree on it, so the key has to depend on it.
    """

    key: bytes
    blocks: Sequence[int]
    parent: bytes = NO_KEY
    group: int = 0
    first_block: int = 0
    rows: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # An engine pickles each step's chunks for its ranks, and a dataclass's own way is several times slower.
        return type(self), (self.key, self.blocks, self.parent, self.group, self.first_block, self.rows)


class Worker:
    """Stores and loads the blocks of one rank. Namespace.attach makes one."""

    device: str
    """Where the tensors are: "host" or "cuda:N"."""

    def __init__(self, namespace: object, handle: int, layout: Layout) -> None:
        self.device = layout.device
        self._gpu = gpu_of(self.device)
        self._handle = handle
        self._closer = Closer(self, handle, namespace, layout)

    def store(
        self,
        chunks: Sequence[Chunk],
        *,
        wait: bool = False,
        stream: Any = None,
        tenant: bytes = NO_TENANT,
        ttl: float | None = None,
    ) -> Job:
        """Starts copying chunks into the cache, and returns at once. The blocks must not change until it is done.

        Only a caller's mistake raises here. Every other failure is in the job's results. The call has read the chunks
        when it returns. It does not wait for the GPU, and must not be made while the stream is captured into a graph.

        Args:
            wait: waits for a slow directory, or for room. Without it, what does not fit is dropped and reported.
            stream: the job follows the work that this torch.cuda.Stream holds now. The default is the current one.
                With False it follows none, since the blocks are ready.
            tenant: whose chunks these are, as tenant_of gives it. Their lookups and loads have to name the same.
            ttl: the seconds that they live, unless the cache's own is shorter. A chunk that is there keeps its time.
        """
        return self._submit(
            chunks, True, bool(wait), False, stream, tenant, 0 if ttl is None else _abi.limit("ttl", ttl), 0
        )

    def load(
        self,
        chunks: Sequence[Chunk],
        *,
        by_layer: bool = False,
        stream: Any = None,
        tenant: bytes = NO_TENANT,
        saves: float = 0,
    ) -> Job:
        """Starts copying chunks into their blocks, and is otherwise like store.

        The blocks of a chunk that failed may hold anything, and have to be recomputed.

        Args:
            by_layer: delivers the first layers of all chunks first, for Job.wait_layer.
            saves: the seconds of the engine's time that it saves, for the status. Of several workers, one should say.
        """
        return self._submit(
            chunks, False, False, bool(by_layer), stream, tenant, 0, _abi.nanoseconds("saves", saves) if saves else 0
        )

    def _submit(
        self,
        chunks: Sequence[Chunk],
        store: bool,
        wait: bool,
        by_layer: bool,
        stream: Any,
        tenant: bytes,
        ttl_ns: int,
        saves_ns: int,
    ) -> Job:
        lib, following = library(), 0 if stream is False else raw_stream(self._gpu, stream)
        try:
            chunks = tuple(chunks)
            job = lib.submit(
                self._handle, store, wait, by_layer, stream is False, following, ttl_ns, saves_ns, chunks, tenant
            )
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
            _abi.tenant(tenant)
            _explain(chunks)
            raise InvalidError(f"the chunks cannot be read: {error}") from None
        if job < 0:
            raise lib.error(job)
        return Job(self, job, len(chunks), self._gpu)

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


def _explain(chunks: object) -> None:
    if not isinstance(chunks, tuple):
        raise InvalidError(f"chunks is a {type(chunks).__name__}: want a list of Chunks") from None
    for number, chunk in enumerate(chunks):
        if not isinstance(chunk, Chunk):
            raise InvalidError(f"chunk {number} is a {type(chunk).__name__}: want a Chunk") from None
        _abi.check_key(f"chunk {number}: its key", chunk.key)
        _abi.check_key(f"chunk {number}: its parent", chunk.parent)
        _abi.integer(f"chunk {number}: its group", chunk.group, ctypes.c_int32)
        _abi.integer(f"chunk {number}: its first_block", chunk.first_block, ctypes.c_int32)
        _abi.integer(f"chunk {number}: its rows", chunk.rows, ctypes.c_int32)
        if not hasattr(chunk.blocks, "__len__"):
            raise InvalidError(f"chunk {number}: its blocks are {chunk.blocks!r}: want a list of ids") from None
        _abi.integers(f"chunk {number}: a block id", chunk.blocks, ctypes.c_int32)
