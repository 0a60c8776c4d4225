"""Tells a worker that its server is stuck. The scheduler's lookups notice that only on their own host."""

import math
import threading
import time
from contextlib import suppress

from .. import Cache, DeadlineError, Error

_ASK_SECONDS = 0.25
_STUCK_SECONDS = 2


class Pulse:
    """A job's age would not do, since one that reads a slow tier may take long."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # When the open question began, and when the last one ended, which is never while one is open.
        self._began, self._ended = math.inf, -math.inf

    def has_stopped(self) -> bool:
        """Never waits. It asks the server anew only when it is called, which is while jobs run."""
        now = time.monotonic()
        if now - self._ended > _ASK_SECONDS:
            self._began, self._ended = now, math.inf
            threading.Thread(target=self._ask, name="telpher-pulse", daemon=True).start()
        return now - self._began > _STUCK_SECONDS

    def _ask(self) -> None:
        """Ends with an answer or with the connection, whose loss fails its jobs and says nothing of the next one."""
        with suppress(Error):
            while not self._is_answered():
                pass
        self._began, self._ended = math.inf, time.monotonic()

    def _is_answered(self) -> bool:
        try:
            self._cache.stats()
        except DeadlineError:
            return False
        return True
