"""Holds a step's chunks back until vLLM has accepted the step, and every rank has found its weights unchanged."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from ._messages import Check
from ._pins import Pins
from ._progress import Source


@dataclass
class _Candidate:
    step: SchedulerOutput
    sources: list[Source]
    pins: Pins
    ranks_left: int
    is_accepted: bool = False


class Candidates:
    """One rank's own word would not do: its KV also depends on the other ranks' weights."""

    def __init__(self, pin: Callable[[list[Source]], Pins], ranks: int) -> None:
        self._pin = pin
        self._ranks = ranks
        self._numbers = itertools.count()
        self._unanswered: deque[SchedulerOutput] = deque()
        self._waiting: dict[int, _Candidate] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def follow(self, step: SchedulerOutput) -> None:
        self._unanswered.append(step)

    def check(self, step: SchedulerOutput, epoch: int, sources: list[Source], is_thorough: bool) -> Check:
        check = Check(next(self._numbers), epoch, is_thorough)
        if sources:
            self._waiting[check.number] = _Candidate(step, sources, self._pin(sources), self._ranks)
        return check

    def accept(self, step: SchedulerOutput) -> bool:
        """Returns False if vLLM has passed over an earlier step, as it does when it recovers from a fault."""
        if not any(step is scheduled for scheduled in self._unanswered):
            return True
        is_next = self._unanswered[0] is step
        while self._unanswered.popleft() is not step:
            pass
        for candidate in self._waiting.values():
            candidate.is_accepted |= candidate.step is step
        return is_next

    def hear(self, checked: Counter[int]) -> None:
        for number, ranks in checked.items():
            if candidate := self._waiting.get(number):
                candidate.ranks_left -= ranks

    def take_proven(self) -> Iterator[list[Source]]:
        """Yields in the order of the steps, so that parents are stored first. The caller has to pin what it keeps."""
        for number, candidate in list(self._waiting.items()):
            if candidate.ranks_left or not candidate.is_accepted:
                break
            del self._waiting[number]
            yield candidate.sources
            candidate.pins.release()

    def drop_requests(self, request_ids: Container[str]) -> None:
        for candidate in self._waiting.values():
            candidate.sources = [s for s in candidate.sources if s.request.request_id not in request_ids]

    def drop_all(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].pins.release()

    def pins(self) -> Iterator[Pins]:
        return (candidate.pins for candidate in self._waiting.values())
