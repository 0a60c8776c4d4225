"""Hears what a request asks of the cache when it arrives, and says what it has got when it ends."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..connector.errands import Errands
from ..connector.hints import NO_HINTS
from ..connector.keys import Chain
from ..connector.metrics import MISSED
from ..connector.misses import final_outcome, log_outcome
from ..connector.steering import Steering
from ._link import Link


class Requests:
    def __init__(self, link: Link) -> None:
        self._link = link
        errands = Errands(link.view, link.finder, link.geometry, partial(link.counts.add, {"refused_hints": 1}))
        self._steering = Steering(None if link.rank else errands, self._start_chain)

    def _start_chain(self, request: Any) -> Chain | None:
        """Media have to get their keys in the order in which SGLang computes them."""
        return self._link.keys.start(request) if request.multimodal_inputs is None else None

    def arrive(self, enqueue: Callable[..., None], request: Any, *rest: object, **named: object) -> None:
        """A request that was retracted or preempted comes this way again."""
        enqueue(request, *rest, **named)
        if (hints := self._link.hints_of(request)) is not NO_HINTS and not (request.output_ids or request.is_retracted):
            self._steering.arrive(request, request.rid, hints)

    def end_step(self) -> None:
        self._steering.end_step(lambda: self._link.scheduler.waiting_queue)

    def follow_insert(self, insert: Callable[..., None], request: Any, **options: object) -> None:
        insert(request, **options)
        if not request.finished():
            return
        link, progress = self._link, self._link.progress_of(request)
        if progress and progress.was_admitted:
            self._steering.finish(progress, request.rid, self._rank_of(request))
        if (outcome := final_outcome(progress)).miss:
            link.counts.add({MISSED + outcome.miss: 1})
        if not link.rank:
            hints = progress.hints if progress else link.hints_of(request)
            log_outcome(request.rid, len(request.origin_input_ids), outcome, hints, link.settings.log_misses)

    def _rank_of(self, request: Any) -> int:
        scheduler = self._link.scheduler
        if not scheduler.enable_priority_scheduling:
            return 0
        return int(-request.priority if scheduler.schedule_low_priority_values_first else request.priority)

    def close(self) -> None:
        self._steering.close()
