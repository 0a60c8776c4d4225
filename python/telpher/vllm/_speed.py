"""Times the engine's prefills, to know what recomputing a hit would cost."""

import statistics
from collections import deque
from time import monotonic
from typing import NamedTuple

from vllm.v1.request import Request, RequestStatus


class _Probe(NamedTuple):
    request: Request
    preemptions: int
    computed_after: int
    step_tokens: int
    began: float


class PrefillMeter:
    """Follows one step at a time, from its scheduling to its output."""

    def __init__(self) -> None:
        self._rates: deque[float] = deque(maxlen=9)
        self._probe: _Probe | None = None

    def tokens_per_second(self) -> float | None:
        return statistics.median(self._rates) if self._rates else None

    def follow(self, request: Request, tokens: int, step_tokens: int) -> None:
        """Takes a request that is about to compute so many tokens, in a step of step_tokens in all."""
        if self._probe is None:
            after = request.num_computed_tokens + tokens
            self._probe = _Probe(request, request.num_preemptions, after, step_tokens, monotonic())

    def check(self) -> None:
        if (probe := self._probe) is None:
            return
        request = probe.request
        if request.status == RequestStatus.FINISHED_ABORTED or request.num_preemptions != probe.preemptions:
            self._probe = None
        elif (
            request.is_finished() or request.num_computed_tokens - request.num_in_flight_tokens >= probe.computed_after
        ):
            self._rates.append(probe.step_tokens / (monotonic() - probe.began))
            self._probe = None
