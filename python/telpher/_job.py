import ctypes
from dataclasses import dataclass

from . import _abi
from ._enums import Tier
from ._errors import Error
from ._library import library, wait
from ._lifetime import JobHandle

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
    """A store or a load under way. Its blocks are the caller's again only once it is done. Dropped, it runs on."""

    __slots__ = ("_chunk_count",)

    def __init__(self, worker: object, handle: int, chunk_count: int) -> None:
        super().__init__(handle, worker)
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
