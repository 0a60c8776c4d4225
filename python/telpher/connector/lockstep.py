"""Keeps the schedulers of one engine in agreement, where each rank has its own.

They stay alike as long as they are given the same. So one decides for all whatever depends on a server, a clock or
chance.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
# Returns this rank, and what each has given.
AllGather = Callable[[Any], tuple[int, list[Any]]]


class Schedulers:
    """All have to make the same calls in the same order. With only one, a call costs nothing."""

    def __init__(self, count: int, all_gather: AllGather) -> None:
        self.count = count
        self._all_gather = all_gather
        self._rank = 0
        self._time = 0.0
        self.gather(None)

    def gather(self, own: T) -> list[T]:
        if self.count == 1:
            return [own]
        self._rank, words = self._all_gather((time.monotonic(), own))
        self._time = words[0][0]
        return [word for _, word in words]

    def decide(self, decision: Callable[[], T]) -> T:
        """Only the first scheduler calls the function."""
        first: Any = self.gather(None if self._rank else decision())[0]
        return first  # type: ignore[no-any-return]

    def is_first(self) -> bool:
        return not self._rank

    def unanimous(self, own: T) -> T | None:
        return own if all(other == own for other in self.gather(own)) else None

    def now(self) -> float:
        """Among several, it is the first one's time when they last spoke."""
        return time.monotonic() if self.count == 1 else self._time


ALONE = Schedulers(1, lambda own: (0, [own]))
