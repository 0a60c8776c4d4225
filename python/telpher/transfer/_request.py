from __future__ import annotations

import ctypes
from typing import Any, Generic, TypeVar, cast

from .. import _abi
from .._errors import InvalidError
from .._library import library, wait
from .._lifetime import JobHandle
from .._tensors import raw_stream

T = TypeVar("T")

# The sides of a post that takes all of a list.
WHOLE = 0, 0, 0, 0, 0, 0
_WHOLE_POST = _abi.POST.pack(_abi.POST.size, *WHOLE, 0, 0, 0, 0, 0, 0, 0)


class Request(JobHandle, Generic[T]):
    """An operation under way. Its local memory is the caller's again only once it has ended. Dropped, it runs on."""

    __slots__ = ("_has_value",)

    def __init__(self, handle: int, needed: object, has_value: bool = False) -> None:
        super().__init__(handle, needed)
        self._has_value = has_value

    def poll(self) -> bool:
        """Returns whether the request has succeeded, or raises its error if it has failed. It never waits."""
        return self._ended(library().job_poll(self._handle))

    def wait(self, timeout: float | None = None) -> T:
        """Waits for the request, and raises its error. An atomic operation returns what the word held.

        TimeoutError and KeyboardInterrupt leave the request running, until its own deadline.
        """
        if (status := wait(self._handle, timeout)) == _abi.OK:
            self._let_go()
        elif not self._ended(status):
            raise TimeoutError(f"the request is still running after {timeout} s")
        if not self._has_value:
            return cast(T, None)
        lib, value = library(), ctypes.c_uint64()
        lib.check(lib.job_value(self._handle, value))
        return cast(T, value.value)

    def cancel(self) -> None:
        """Asks the request to end soon, and returns at once. Wait for it before reusing its memory."""
        lib = library()
        lib.check(lib.job_cancel(self._handle))

    def _ended(self, status: int) -> bool:
        if status == _abi.PENDING:
            return False
        try:
            library().check(status)
        finally:
            self._let_go()
        return True


class _Succeeded(Request[None]):
    """A request that had succeeded when its post returned, and so has no handle."""

    __slots__ = ()

    def __init__(self) -> None:
        pass

    def __del__(self, exiting: object = None) -> None:
        pass

    def poll(self) -> bool:
        return True

    def wait(self, timeout: float | None = None) -> None:
        pass

    def cancel(self) -> None:
        pass


def flush(owner: object, handle: int) -> Request[None]:
    lib = library()
    return Request(lib.create(lib.flush, handle), owner)


def post(
    handle: int,
    get: bool,
    sides: tuple[int, ...],
    gpu: int | None,
    notify: Any,
    timeout: float | None,
    stream: Any,
    needed: object,
    on_gpu: tuple[bool, bool] = (False, False),
) -> Request[None]:
    """Starts a put or a get. `sides` has the fields of telpher_post that say what moves, and `on_gpu` its last."""
    if notify is None and timeout is None and gpu is None and stream is None:
        packed = _WHOLE_POST if sides is WHOLE else _abi.POST.pack(_abi.POST.size, *sides, 0, 0, 0, 0, 0, 0, 0)
    else:
        notification = None if notify is None else message(notify)
        carried = (0, 0) if notification is None else (_abi.address(notification), len(notification))
        following = (0, 1) if stream is False else (raw_stream(gpu, stream), 0)
        packed = _abi.POST.pack(_abi.POST.size, *sides, *carried, _abi.limit("timeout", timeout), *following, *on_gpu)
    if (job := (lib := library()).move(handle, get, packed)) < 0:
        raise lib.error(job)
    return Request(job, needed) if job else _Succeeded()


def message(data: Any) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidError(f"the notification is a {type(data).__name__}: want bytes")
    return bytes(data)
