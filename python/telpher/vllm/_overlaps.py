"""The scheduler's care for the loads that a step may read before they are known to have succeeded.

vLLM's own recovery from such a load's failure keeps the step's token in the worker, and its blocks in the prefix
cache. So nothing of the request is shared until the load is proven, and after a failure it is preempted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ..connector.hooks import intercept
from ..connector.ways import Batch, Timetable, Way
from ._engine import Engine
from ._pins import Pins


@dataclass
class _Unproven:
    job: int
    way: Way
    arrival: float
    # An abort gives the blocks back at once, since vLLM takes them for loaded.
    pins: Pins
    # vLLM keeps the request out of its steps until it is told that the load has ended.
    is_parked: bool
    was_read: bool = False


class Overlaps:
    def __init__(self, engine: Engine, timetable: Timetable) -> None:
        self._engine = engine
        self._timetable = timetable
        self._manager = engine.scheduler.kv_cache_manager
        self._unproven: dict[Request, _Unproven] = {}
        # vLLM caches a request's blocks as it allocates them, before it tells the connector.
        self.offered: Request | None = None
        intercept(self._manager.coordinator, "cache_blocks", self._cache_blocks)

    def __bool__(self) -> bool:
        return bool(self._unproven)

    def _cache_blocks(self, cache: Callable[[Request, int], None], request: Request, tokens: int) -> None:
        if request is not self.offered and request not in self._unproven:
            cache(request, tokens)

    def plan(self, seconds: float | None, tokens: int) -> tuple[Way, float]:
        """Is for a waiting request, which has so many tokens to compute after its load."""
        queued_until = max((load.arrival for load in self._unproven.values()), default=0)
        running, waiting = self._engine.scheduler.get_request_counts()
        batch = Batch(running + waiting - 1, self._next_batch().tokens)
        return self._timetable.plan(seconds, queued_until, tokens, batch)

    def _next_batch(self) -> Batch:
        requests = self._engine.ready_requests()
        return Batch(len(requests), sum(map(_tokens_left, requests)))

    def begin(self, request: Request, job: int, way: Way, arrival: float, pins: Pins) -> None:
        self._unproven[request] = _Unproven(job, way, arrival, pins, is_parked=way is Way.JOINING)

    def let_join(self) -> None:
        """Is for just before a step is scheduled."""
        for request, load in self._unproven.items():
            if load.is_parked and not request.is_finished():
                if not self._timetable.may_join(load.arrival, _tokens_left(request), self._next_batch()):
                    return
                load.is_parked = False
                self._engine.end_load(request.request_id)

    def begin_step(self, step: SchedulerOutput) -> list[int]:
        """Returns the jobs that the step has to wait for."""
        loads = [load for request, load in self._unproven.items() if request.request_id in step.num_scheduled_tokens]
        for load in loads:
            load.was_read = True
        if tokens := step.total_num_scheduled_tokens:
            self._timetable.begin_step(id(step), tokens, max((load.arrival for load in loads), default=0))
        return [load.job for load in loads]

    def end_step(self, step: SchedulerOutput) -> None:
        self._timetable.end_step(id(step))

    def request_of(self, job: int) -> Request | None:
        return next((request for request, load in self._unproven.items() if load.job == job), None)

    def requests(self) -> list[Request]:
        return list(self._unproven)

    def end(self, request: Request, succeeded: bool) -> Way:
        """Is for when no rank writes to the blocks any more. Returns the way that the load turned out to take."""
        load = self._unproven.pop(request)
        if succeeded:
            self._engine.cache_blocks(request)
        else:
            self._engine.recompute(request)
        if load.is_parked:
            self._engine.end_load(request.request_id)
        load.pins.release()
        return load.way if load.was_read else Way.BEFORE


def _tokens_left(request: Request) -> int:
    return int(max(1, request.num_tokens - request.num_computed_tokens))
