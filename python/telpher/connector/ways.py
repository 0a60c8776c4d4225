"""Times an engine's steps, to know what recomputing a hit would cost, and which way to load it costs least."""

import statistics
from collections import deque
from collections.abc import Hashable
from enum import Enum
from time import monotonic
from typing import NamedTuple

# A step of fewer tokens takes as long as reading the weights does, whatever it computes.
_SHORT_STEP_TOKENS = 256
# The engine takes an output late while it launches the next step, which distorts the time of any shorter one.
_LONG_STEP_TOKENS = 1024


class Way(Enum):
    # The request waits until its load has ended, while others run.
    BEFORE = "before"
    # It runs at once, and each layer of the step waits for its share of the load.
    WITHIN = "within"
    # It waits until the rest of its load will arrive in time, and then runs as above.
    JOINING = "joining"


class Batch(NamedTuple):
    """Who else would be in the next step."""

    requests: int
    tokens: int


class _Step(NamedTuple):
    scheduled: float
    tokens: int
    # When the loads that it waits for should end, or 0.
    arrival: float


class Timetable:
    """Its times are guesses, and a wrong one costs only time."""

    # Lets tests and benchmarks take one way for every hit that could take any.
    forced: Way | None = None

    def __init__(
        self, layers: int, overtakes: bool, most_tokens: int, chunk_tokens: int, given_speed: float | None
    ) -> None:
        """A load arrives in so many layers. If it overtakes, it need not wait for the steps that are under way."""
        self._layers = layers
        self._overtakes = overtakes
        self._most_tokens = most_tokens
        self._chunk_tokens = chunk_tokens
        self._given_speed = given_speed
        self._short_steps: deque[float] = deque(maxlen=9)
        self._token_seconds: deque[float] = deque(maxlen=9)
        self._rough_speeds: deque[float] = deque(maxlen=9)
        self._under_way: dict[Hashable, _Step] = {}
        self._last_output = 0.0

    def begin_step(self, name: Hashable, tokens: int, arrival: float) -> None:
        self._under_way[name] = _Step(monotonic(), tokens, arrival)

    def end_step(self, name: Hashable) -> None:
        """Steps end in order, so an earlier one that has not is lost."""
        if name not in self._under_way:
            return
        while (oldest := next(iter(self._under_way))) != name:
            del self._under_way[oldest]
        step, now = self._under_way.pop(name), monotonic()
        began = max(step.scheduled, self._last_output)
        if step.arrival <= began and step.tokens < _SHORT_STEP_TOKENS:
            self._short_steps.append(now - began)
        elif step.arrival <= began and step.tokens >= _LONG_STEP_TOKENS:
            self._token_seconds.append((now - began) / step.tokens)
        if step.arrival <= step.scheduled and step.tokens >= self._chunk_tokens:
            # It counts the wait behind earlier steps too, and so never makes recomputing look better than it is.
            self._rough_speeds.append(step.tokens / (now - step.scheduled))
        self._last_output = now

    def tokens_per_second(self) -> float | None:
        """Returns the speed of recomputing, unless no step has computed a chunk's worth yet."""
        return self._given_speed or self._measured_speed() or _median(self._rough_speeds)

    def _measured_speed(self) -> float | None:
        seconds = _median(self._token_seconds)
        return seconds and 1 / seconds

    def plan(self, seconds: float | None, queued_until: float, tokens: int, batch: Batch) -> tuple[Way, float]:
        """Returns the way for a load that takes so long, if that is known, and when it should end.

        Earlier loads have the bus until queued_until, and the request has so many tokens left to compute.
        """
        begins = monotonic() if self._overtakes else self._next_start()
        arrival = max(begins, queued_until) + (seconds or 0)
        if self.forced:
            way = self.forced
        elif seconds is None and batch.requests:
            way = Way.BEFORE
        else:
            way = Way.WITHIN if self.may_join(arrival, tokens, batch) else Way.JOINING
        if way is Way.JOINING and not self._overtakes:
            arrival = max(begins + self._seconds(batch.tokens), queued_until) + (seconds or 0)
        return way, arrival

    def may_join(self, arrival: float, tokens: int, batch: Batch) -> bool:
        """Says whether all together wait less if the request joins the next step than if it sits that one out."""
        if self.forced or not batch.requests:
            return True
        # Only the last layer has to be computed after the load's end.
        hidden = self._seconds(batch.tokens + tokens) * (self._layers - 1) / self._layers
        stall = arrival - self._next_start() - hidden
        return stall * (batch.requests + 1) <= self._seconds(batch.tokens)

    def _next_start(self) -> float:
        end = self._last_output
        for step in self._under_way.values():
            end = max(max(end, step.scheduled) + self._seconds(step.tokens), step.arrival)
        return max(end, monotonic())

    def _seconds(self, tokens: int) -> float:
        """What has not been measured yet counts as no time, and so hides no load."""
        speed = self._measured_speed() or self.tokens_per_second()
        return (_median(self._short_steps) or 0) + (min(tokens, self._most_tokens) / speed if speed else 0)


def _median(values: deque[float]) -> float | None:
    return statistics.median(values) if values else None
