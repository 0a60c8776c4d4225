"""Times SGLang's steps, to know what waiting for a load, or recomputing it, would cost."""

import statistics
from collections import deque
from time import monotonic
from typing import Any

from ..connector.ways import Batch, Timetable, Way


class Clock:
    def __init__(self, scheduler: Any, layers: int, chunk_tokens: int, given_speed: float | None) -> None:
        self._scheduler = scheduler
        self._chunk_tokens = chunk_tokens
        self._given_speed = given_speed
        self._speeds: deque[float] = deque(maxlen=9)
        # When each prefill that is being timed was launched, and its tokens.
        self._prefills: dict[int, tuple[float, int]] = {}
        self._last_output = 0.0
        most_tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        # A step under way may still write to the slots that SGLang hands out, so no load overtakes it.
        self._timetable = Timetable(layers, False, most_tokens, self.tokens_per_second)

    def tokens_per_second(self) -> float | None:
        return self._given_speed or (statistics.median(self._speeds) if self._speeds else None)

    def begin_step(self, batch: Any, arrival: float) -> None:
        """arrival is when the loads that it waits for should end, or 0."""
        number = self._scheduler.forward_ct + 1
        tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else len(batch.reqs)
        self._timetable.begin_step(number, tokens, arrival)
        if batch.forward_mode.is_extend() and tokens >= self._chunk_tokens and not arrival:
            self._prefills[number] = monotonic(), tokens

    def end_step(self, batch: Any) -> None:
        self._timetable.end_step(batch.forward_iter)
        now = monotonic()
        if prefill := self._prefills.pop(batch.forward_iter, None):
            self._speeds.append(prefill[1] / (now - max(prefill[0], self._last_output)))
        self._last_output = now

    def plan(self, seconds: float | None, queued_until: float, tokens: int, adder: Any) -> tuple[Way, float]:
        """Is for a waiting request, which has so many tokens to compute after its load."""
        decoders = len(adder.running_batch.reqs) if adder.running_batch else 0
        admitted = sum(request.extend_len for request in adder.can_run_list)
        others = Batch(decoders + len(self._scheduler.waiting_queue) - 1, decoders + admitted)
        way, arrival = self._timetable.plan(seconds, queued_until, tokens, others)
        # SGLang can put a load under no step but the one that admits its request.
        return Way.WITHIN if way is Way.WITHIN else Way.BEFORE, arrival
