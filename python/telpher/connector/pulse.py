"""Tells a worker that its server is stuck. The scheduler's lookups notice that only on their own host."""

import math
import threading
import time

from .. import Cache, Error

_ASK_SECONDS = 0.25
_STUCK_SECONDS = 2


class Pulse:
    """A job's age would not do, since one that reads a slow tier may take long."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # When the last question ended, which is never while one is open.
        self._ended = -math.inf
        self._silent_since = math.inf

    def has_stopped(self) -> bool:
        """Never waits. It asks the server anew only when it is called, which is while jobs run."""
        now = time.monotonic()
        if (idle := now - self._ended) > _ASK_SECONDS:
            self._ended = math.inf
            # An old silence says nothing about now.
            self._silent_since = now if idle > _STUCK_SECONDS else min(now, self._silent_since)
            threading.Thread(target=self._ask, name="telpher-pulse", daemon=True).start()
        return now - self._silent_since > _STUCK_SECONDS

    def _ask(self) -> None:
        try:
            self._cache.stats()
            self._silent_since = math.inf
        except Error:
            return
        finally:
            self._ended = time.monotonic()
