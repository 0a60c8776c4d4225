"""Loads libtelpher on first use, and refuses it to a child forked after that."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from . import _abi
from ._errors import BY_STATUS, Error, ForkError

T = TypeVar("T")

_NATIVE = Path(__file__).resolve().with_name("_native")

# Python runs signal handlers only between calls, so no call waits for longer than this.
_SLICE_SECONDS = 0.05
_SLICE_NANOSECONDS = round(_SLICE_SECONDS * 1e9)


def command_path() -> Path:
    """Returns the `telpher` command that came with this package, whether or not it is on PATH."""
    return _native_file("telpher")


def _native_file(name: str) -> Path:
    path = _NATIVE / name
    if not path.exists():
        raise Error(f"{path} has not been built: run `pip install -e .` in the checkout")
    return path


class Library:
    """Has each function of telpher.h as an attribute, without its prefix."""

    submit: Callable[[int, bool, bool, bool, bool, int, int, int, tuple[object, ...], bytes], int]
    """Packs chunks and calls store or load: see cmd/libtelpher/python.c."""
    move: Callable[[int, bool, bytes], int]
    """Starts a put or a get, likewise."""

    def __init__(self, path: Path) -> None:
        with_gil, without_gil = ctypes.PyDLL(str(path)), ctypes.CDLL(str(path))
        if (version := with_gil.telpher_abi_version()) != _abi.ABI_VERSION:
            raise Error(f"{path} has ABI version {version}, and this package {_abi.ABI_VERSION}: install it again")
        self._message = with_gil.telpher_error_message
        self._message.restype = ctypes.c_char_p
        with_gil.telpherPythonSubmit.restype = with_gil.telpherPythonMove.restype = ctypes.py_object
        self.submit, self.move = with_gil.telpherPythonSubmit(), with_gil.telpherPythonMove()
        for dll, functions in (with_gil, _abi.NEVER_WAIT), (without_gil, _abi.MAY_WAIT):
            for name, arguments in functions.items():
                function = dll["telpher_" + name]
                function.argtypes = arguments
                setattr(self, name, function)

    def __getattr__(self, name: str) -> Callable[..., int]:
        raise AttributeError(name)

    def error(self, status: int) -> Error:
        """Returns the error of this thread's latest call."""
        return BY_STATUS.get(status, Error)(self._message().decode(errors="replace"))

    def check(self, status: int) -> int:
        if status < 0:
            raise self.error(status)
        return status

    def create(self, function: Callable[..., int], *arguments: Any) -> int:
        """Calls a function whose last argument receives a handle."""
        handle = ctypes.c_uint64()
        if (status := function(*arguments, handle)) < 0:
            raise self.error(status)
        return handle.value


_library: Library | None = None
_pid = 0
_forked = False


def library() -> Library:
    global _library, _pid
    if _forked:
        raise ForkError(
            f"telpher was first used in process {_pid}, and cannot work in a process forked from it: "
            "fork before opening a Cache or an Agent, or use multiprocessing's 'spawn' or 'forkserver' method"
        )
    if _library is None:
        # No lock, which a fork could copy while it is held: loading twice does no harm.
        _pid = os.getpid()
        _library = Library(_native_file("libtelpher.so"))
    return _library


def forked() -> bool:
    return _forked


def _note_fork() -> None:
    global _forked
    _forked = _pid != 0


os.register_at_fork(after_in_child=_note_fork)


def slices(timeout: float | None) -> Iterator[int]:
    """Cuts a wait into short ones, in nanoseconds, so that Ctrl-C gets through."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > 0:
        yield round(min(left, _SLICE_SECONDS) * 1e9)


def interruptibly(call: Callable[[], T]) -> T:
    """Lets Ctrl-C through a call that cannot be cut into slices. Its result is then dropped."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="telpher-call", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(_SLICE_SECONDS)
    if errors:
        raise errors.pop()  # Left there, it would be in a cycle with its frames, and keep their tensors.
    return results[0]


def wait(job: int, timeout: float | None) -> int:
    """Returns a job's status once it is done, or PENDING after the timeout."""
    lib = library()
    status = lib.job_poll(job)
    if status == _abi.PENDING and timeout is None:
        status = lib.job_wait(job, _SLICE_NANOSECONDS)  # which is all that a short job needs, and quicker than slices
    if status == _abi.PENDING:
        for nanoseconds in slices(timeout):
            if (status := lib.job_wait(job, nanoseconds)) != _abi.PENDING:
                break
    return status


def run_task(start: Callable[..., int], handle: int, timeout: float | None, unfinished: str) -> None:
    """Runs a job that has no chunks, and gives it up on a timeout or Ctrl-C."""
    lib = library()
    job = lib.create(start, handle)
    try:
        if lib.check(wait(job, timeout)) == _abi.PENDING:
            raise TimeoutError(f"{unfinished} after {timeout} s")
    finally:
        lib.job_cancel(job)
        lib.free(job)
