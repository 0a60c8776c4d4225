"""Loads chunks that another engine may still be storing, each as soon as it is there."""

import threading
import time
from collections.abc import Callable, Sequence

from .. import CancelledError, Chunk, Error, Job, Namespace, NotFoundError, Result, Tier

# The pause between two lookups is this share of the time since the last arrival, and so adds no more than that.
_PAUSE_SHARE = 1 / 16
_LEAST_PAUSE_SECONDS = 0.0003


class Arrival:
    """Is used like a Job. The early chunks load while the late ones are on their way."""

    def __init__(
        self,
        namespace: Namespace,
        tenant: bytes,
        load: Callable[[list[Chunk]], Job],
        chunks: Sequence[Chunk],
        seconds: float,
    ) -> None:
        self._namespace = namespace
        self._tenant = tenant
        self._load = load
        self._chunks = chunks
        self._seconds = seconds
        # The places of each group's chunks that have not been found yet.
        self._missing: dict[int, list[int]] = {}
        for place, chunk in enumerate(chunks):
            self._missing.setdefault(chunk.group, []).append(place)
        self._jobs: list[tuple[list[int], Job]] = []
        self._cause: Error = NotFoundError(f"the prefill engine's chunks have not arrived within {seconds:.1f} s")
        # No job starts once this is set, which takes the lock.
        self._is_over, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._run, name="telpher-arrival", daemon=True).start()

    def _run(self) -> None:
        try:
            self._follow()
        except Error as error:
            self._cause = error
        finally:
            self._is_over.set()

    def _follow(self) -> None:
        latest = time.monotonic()
        deadline = latest + self._seconds
        while self._missing and not self._is_over.is_set():
            now = time.monotonic()
            if places := self._take_found(local=True) or self._take_found(local=False):
                self._start(places)
                latest = time.monotonic()
            elif now > deadline:
                return
            else:
                self._is_over.wait(max(_LEAST_PAUSE_SECONDS, (now - latest) * _PAUSE_SHARE))

    def _take_found(self, local: bool) -> list[int]:
        """Chunks are stored in order, so a lookup stops at the first that is missing."""
        found = []
        for group, places in list(self._missing.items()):
            keys = [self._chunks[place].key for place in places]
            count = self._namespace.lookup(keys, groups=[group], tenant=self._tenant, peek=True, local=local).prefix
            found += places[:count]
            del places[:count]
            if not places:
                del self._missing[group]
        return found

    def _start(self, places: list[int]) -> None:
        with self._lock:
            if not self._is_over.is_set():
                self._jobs.append((places, self._load([self._chunks[place] for place in places])))

    def poll(self) -> list[Result] | None:
        if not self._is_over.is_set():
            return None
        results = [Result(self._cause, Tier.NONE)] * len(self._chunks)
        for places, job in reversed(self._jobs):
            if (ended := job.poll()) is None:
                return None
            for place, result in zip(places, ended, strict=True):
                results[place] = result
        return results

    def wait(self, timeout: float | None = None, *, check: bool) -> None:
        began = time.monotonic()
        if not self._is_over.wait(timeout):
            raise TimeoutError("the load still waits for chunks")
        for _, job in self._jobs:
            job.wait(None if timeout is None else max(0, began + timeout - time.monotonic()), check=check)

    def cancel(self) -> None:
        with self._lock:
            if not self._is_over.is_set():
                self._cause = CancelledError("the load was cancelled")
            self._is_over.set()
        for _, job in self._jobs:
            job.cancel()
