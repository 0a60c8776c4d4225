import ctypes
from dataclasses import dataclass
from typing import Any

from . import _abi
from ._enums import Tier
from ._errors import Error
from ._library import library, slices, wait
from ._lifetime import JobHandle
from ._tensors import raw_stream

TIERS = tuple(Tier)


@dataclass(frozen=True, slots=True)
class Result:
    """What came of one of a job's chunks."""

    error: Error | None
    """None if the chunk was loaded, or is in the cache."""
    tier: Tier
    """Where the chunk was loaded from, or where it is."""


_SUCCESSES = tuple(Result(None, tier) for tier in Tier)


class Job(JobHandle):
    """A store or a load under way. Its blocks are the caller's again only once it is done. Dropped, it runs on.

    Once it is done, any stream may use the blocks at once.
    """

    __slots__ = ("_chunk_count", "_gpu")

    def __init__(self, worker: object, handle: int, chunk_count: int, gpu: int | None) -> None:
        super().__init__(handle, worker)
        self._gpu = gpu
        self._chunk_count = chunk_count

    def poll(self) -> list[Result] | None:
        """Returns a result for each chunk, in order, or None while the job runs. It never waits."""
        if library().job_poll(self._handle) == _abi.PENDING:
            return None
        return self._results()

    def wait(self, timeout: float | None = None, *, check: bool = True) -> list[Result]:
        """Waits for the job, and returns a result for each chunk, in order.

        With `check`, it raises the first chunk's error instead, if there is one.
        TimeoutError and KeyboardInterrupt leave the job running.
        """
        status = wait(self._handle, timeout)
        if status == _abi.PENDING:
            raise TimeoutError(f"the job is still running after {timeout} s")
        if check and status != _abi.OK:
            error = library().error(status)
            self._let_go()
            raise error
        return self._results()

    def wait_layer(self, layer: int, timeout: float | None = None, *, stream: Any = None) -> None:
        """Makes later work on a stream wait until a load has written this layer and the earlier ones.

        The call itself waits only until that writing is queued on the GPU; with host tensors, until it is done.
        A chunk that fails holds nothing up, so look at the job's results before you trust what was computed.
        A CUDA graph cannot capture the wait: call it between graphs.

        Args:
            layer: as Namespace.attach numbered them. One beyond the last stands for the last.
            stream: a torch.cuda.Stream. The default is the current one.
        """
        lib, waiting = library(), raw_stream(self._gpu, stream)
        layer = _abi.integer("layer", layer, ctypes.c_int32)
        for nanoseconds in slices(timeout):
            if lib.check(lib.job_wait_layer(self._handle, layer, waiting, nanoseconds)) == _abi.OK:
                return
        if lib.check(lib.job_wait_layer(self._handle, layer, waiting, 0)) != _abi.OK:
            raise TimeoutError(f"layer {layer} is not on its way after {timeout} s")

    def cancel(self) -> None:
        """Asks the job to end soon, and returns at once. Wait for it before reusing the blocks."""
        lib = library()
        lib.check(lib.job_cancel(self._handle))

    def _results(self) -> list[Result]:
        self._let_go()
        lib, count = library(), self._chunk_count
        statuses, tiers = (ctypes.c_int32 * count)(), ctypes.create_string_buffer(count)
        lib.check(lib.job_results(self._handle, statuses, tiers, count))
        return [
            Result(lib.error(lib.job_chunk(self._handle, index)), TIERS[tier]) if status else _SUCCESSES[tier]
            for index, (status, tier) in enumerate(zip(statuses[:], tiers.raw, strict=True))
        ]
