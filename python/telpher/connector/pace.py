"""Spaces out the checks of the weights that only decoding asks for."""

import math
from time import monotonic

_LEAST_SECONDS, _MOST_SECONDS = 1, 10
# Half of what decoding may lose. The samples that steps take in between have the rest.
_SHARE_OF_TIME = 0.001


class Pace:
    def __init__(self) -> None:
        self._last = -math.inf
        self._cost = 0.0

    def is_due(self) -> bool:
        return monotonic() - self._last >= min(max(_LEAST_SECONDS, self._cost / _SHARE_OF_TIME), _MOST_SECONDS)

    def note_check(self) -> None:
        self._last = monotonic()

    def note_cost(self, seconds: float) -> None:
        self._cost = seconds or self._cost

    def hurry(self) -> None:
        self._last = -math.inf
