"""Ends the handles of dropped objects, and keeps their tensors until nothing can touch them.

A finalizer can run on any thread and under any lock, so it leaves all waiting to one background thread.
"""

import atexit
import ctypes
import logging
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ._abi import PENDING
from ._errors import DeadlineError, Error, InvalidError
from ._library import forked, library, wait

# A chore that depends on a peer does not wait for it, but returns True, and is tried again this often.
_RETRY_SECONDS = 0.05
# A region that no peer holds closes sooner than this, and so gives its tensor back without a retry.
_REGION_SECONDS = 0.001

Chore = Callable[[], bool | None]

_chores: queue.SimpleQueue[Chore | None] = queue.SimpleQueue()
_janitor_lock = threading.Lock()
_janitor: threading.Thread | None = None
_unclosed_roots: set["Closer"] = set()
# Held by the job's own object, these would be finalized with it in a dropped cycle.
_needed_by_job: dict[int, object] = {}


def when_dropped(owner: object, action: Callable[..., None], *arguments: Any) -> None:
    # At exit the caches and agents are closed instead, which lets running stores finish.
    weakref.finalize(owner, _unless_forked, action, *arguments).atexit = False


def _unless_forked(action: Callable[..., None], *arguments: Any) -> None:
    if not forked():
        action(*arguments)


def free(handle: int) -> None:
    library().free(handle)


class JobHandle:
    """Owns a job's handle, and keeps what the job needs until it is done. Dropped, the job runs on."""

    __slots__ = ("__weakref__", "_handle")

    def __init__(self, handle: int, needed: object) -> None:
        self._handle = handle
        _needed_by_job[handle] = needed

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Not when_dropped, which would be a sixth of a small request's time.
        if exiting() or forked():
            return
        if self._handle in _needed_by_job:
            _chores.put(partial(_outlive, self._handle))
        else:
            free(self._handle)

    def __reduce__(self) -> Any:
        raise InvalidError(f"a {type(self).__name__} cannot be copied, or leave its process")

    def _let_go(self) -> None:
        """Is called once the job is known to be done."""
        _needed_by_job.pop(self._handle, None)


def _outlive(job: int) -> bool:
    if library().job_poll(job) == PENDING:
        return True
    del _needed_by_job[job]
    free(job)
    return False


class Closer:
    """Closes an object once, by request or when it is dropped, and then lets go of what it needed."""

    def __init__(self, owner: object, handle: int, *needed: object) -> None:
        self._handle = handle
        self._needed = needed
        self._lock = threading.Lock()
        self._job = 0
        when_dropped(owner, _chores.put, self.close_unasked)

    def close(self, timeout_ns: int = 0) -> None:
        """Every call waits for the end, and the first reports how it went."""
        lib = library()
        with self._lock:
            if first := not self._job:
                self._job = lib.create(lib.close, self._handle, timeout_ns)
                when_dropped(self, free, self._job)
        try:
            status = wait(self._job, None)
        except KeyboardInterrupt:
            lib.job_cancel(self._job)
            raise
        error = lib.error(status) if first and status < 0 else None
        self._needed = ()
        _unclosed_roots.discard(self)
        if error:
            raise error

    def close_unasked(self) -> None:
        try:
            self.close()
        except Error as error:
            _warn(error)


class RegionCloser:
    """Closes a region, which a stopped peer can keep from succeeding. Until it has, it keeps what the region needs."""

    def __init__(self, owner: object, handle: int, *needed: object) -> None:
        self._handle = handle
        self._needed = needed
        self._lock = threading.Lock()
        self._job = 0
        when_dropped(owner, _chores.put, self._close_unasked)

    def close(self, timeout_ns: int, patience: float | None = None) -> bool:
        """Returns False if closing is still under way after `patience` seconds."""
        lib = library()
        with self._lock:
            if not self._job:
                self._job = lib.create(lib.close, self._handle, timeout_ns)
                when_dropped(self, free, self._job)
            job = self._job
        status = wait(job, patience)
        if status < 0:
            with self._lock:
                self._job = 0 if self._job == job else self._job
            # Asked again, since a finalizer may have replaced this thread's message meanwhile.
            raise lib.error(lib.job_poll(job))
        if status != PENDING:
            self._needed = ()
        return status != PENDING

    def _close_unasked(self) -> bool:
        try:
            return not self.close(0, patience=_REGION_SECONDS)
        except DeadlineError as error:
            _warn(error)
            return True
        except Error as error:
            _warn(error)
            # The peer may write at any time, so not even the interpreter's end may free the memory.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._needed))
            return False


def _warn(error: Error) -> None:
    # As text: a handler that kept the error would keep its frames, and their tensors.
    logging.getLogger("telpher").warning("while closing what was left open: %s", str(error))


def root_closer(owner: object, handle: int) -> Closer:
    """Returns the Closer of a cache or an agent, which also runs at exit."""
    global _janitor
    closer = Closer(owner, handle)
    _unclosed_roots.add(closer)
    with _janitor_lock:
        if _janitor is None:
            _janitor = threading.Thread(target=_do_chores, name="telpher-janitor", daemon=True)
            _janitor.start()
    return closer


def _do_chores() -> None:
    unfinished: list[Chore] = []
    due = 0.0
    while True:
        if (now := time.monotonic()) >= due:
            unfinished = [again for again in unfinished if again()]
            due = time.monotonic() + _RETRY_SECONDS
            continue
        with suppress(queue.Empty):
            if (chore := _chores.get(timeout=due - now if unfinished else None)) is None:
                # A peer may yet write to their memory, so not even the interpreter's end may free it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(unfinished))
                return
            if chore():
                unfinished.append(chore)
            del chore  # It must not hold its tensors until the next one comes.


@atexit.register
def _finish() -> None:
    if _janitor is None or forked():
        return
    for closer in _unclosed_roots.copy():
        try:
            closer.close_unasked()
        except KeyboardInterrupt:
            closer.close_unasked()  # The flush has been given up, but the tensors are still in use.
    # A thread that frees a tensor while the interpreter shuts down can abort the process.
    _chores.put(None)
    _janitor.join()
