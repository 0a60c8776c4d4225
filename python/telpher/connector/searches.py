"""Asks other hosts for requests' chunks in the background, since a slow answer would hold up every running request."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from .finder import Finder, Found

# What one step waits for all its answers together. Without other hosts, one takes a fraction of a millisecond.
_STEP_SECONDS = 0.01
# After this, a request does with what this host has. Its two lookups may each wait 500 ms.
_GIVE_UP_SECONDS = 1.5
_THREADS = 16


class _Search(NamedTuple):
    answer: Future[Found]
    deadline: float


class Searches:
    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._threads = ThreadPoolExecutor(_THREADS, "telpher-lookup")
        self._running: dict[str, _Search] = {}
        self._waited = 0.0

    def find(self, request_id: str, keys: Sequence[bytes], tenant: bytes) -> Found | None:
        """Returns None while there is no answer. A later call takes it up."""
        if (search := self._running.get(request_id)) is None:
            return self._start(request_id, keys, tenant)
        if not (answered := search.answer.done()) and time.monotonic() < search.deadline:
            return None
        self.forget(request_id)
        return self._finder.find_again(keys, tenant, search.answer.result() if answered else None)

    def _start(self, request_id: str, keys: Sequence[bytes], tenant: bytes) -> Found | None:
        began = time.monotonic()
        answer = self._threads.submit(self._finder.find, tuple(keys), tenant)
        wait([answer], max(0, _STEP_SECONDS - self._waited))
        self._waited += time.monotonic() - began
        if answer.done():
            return answer.result()
        self._running[request_id] = _Search(answer, began + _GIVE_UP_SECONDS)
        return None

    def end_step(self) -> None:
        self._waited = 0.0

    def forget(self, request_id: str) -> None:
        if search := self._running.pop(request_id, None):
            search.answer.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
