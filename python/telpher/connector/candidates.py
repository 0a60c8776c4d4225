"""Holds a step's chunks back until the engine has accepted the step, and every rank has found its weights unchanged."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .jobs import Pins
from .progress import Source


class Step(Protocol):
    total_num_scheduled_tokens: int


class Check(NamedTuple):
    """Asks whether, after a step, the weights are still those with which an epoch of keys began."""

    number: int
    epoch: int
    # Compares every byte, and not just samples.
    is_thorough: bool = False


@dataclass
class _Candidate:
    # None once the engine has accepted it.
    step: Step | None
    sources: list[Source]
    pins: Pins
    ranks_left: int


class Candidates:
    """One rank's own word would not do: its KV also depends on the other ranks' weights."""

    def __init__(self, pin: Callable[[list[Source]], Pins], ranks: int) -> None:
        self._pin = pin
        self._ranks = ranks
        self._numbers = itertools.count()
        self._unanswered: deque[Step] = deque()
        # Both are in the order of the steps. The first have their check, by its number.
        self._checked: deque[tuple[int, _Candidate]] = deque()
        self._unchecked: deque[_Candidate] = deque()

    def __bool__(self) -> bool:
        return bool(self._checked or self._unchecked)

    def _all(self) -> Iterator[_Candidate]:
        """Begins with the latest."""
        return itertools.chain(reversed(self._unchecked), (candidate for _, candidate in reversed(self._checked)))

    def follow(self, step: Step) -> None:
        self._unanswered.append(step)

    def add(self, step: Step, sources: list[Source]) -> None:
        self._unchecked.append(_Candidate(step, sources, self._pin(sources), self._ranks))

    def add_late(self, sources: list[Source]) -> None:
        """Takes chunks of steps that have been accepted. They keep their place behind the steps under way."""
        step = self._unanswered[-1] if self._unanswered else None
        self._unchecked.append(_Candidate(step, sources, self._pin(sources), self._ranks))

    def has_handed(self) -> bool:
        """Says whether a decode engine waits for chunks that lack only their check's result."""
        accepted = (candidate for _, candidate in self._checked if candidate.step is None)
        return any(source.is_handed for candidate in accepted for source in candidate.sources)

    def has_tokens_under_way(self) -> bool:
        return any(step.total_num_scheduled_tokens for step in self._unanswered)

    def needs_check(self) -> bool:
        return bool(self._unchecked)

    def check_would_free_blocks(self) -> bool:
        return any(candidate.pins.will_free_blocks() for candidate in self._unchecked)

    def check(self, epoch: int, is_thorough: bool, may_overtake: bool = False) -> Check:
        """A check that may overtake the steps under way vouches only for those that have ended."""
        check = Check(next(self._numbers), epoch, is_thorough)
        while self._unchecked and not (may_overtake and self._unchecked[0].step):
            self._checked.append((check.number, self._unchecked.popleft()))
        return check

    def accept(self, step: Step) -> bool:
        """Returns False if the engine has passed over an earlier step, as it does when it recovers from a fault."""
        if not any(step is scheduled for scheduled in self._unanswered):
            return True
        is_next = self._unanswered[0] is step
        while self._unanswered.popleft() is not step:
            pass
        for candidate in self._all():
            if candidate.step is None:
                break
            if candidate.step is step:
                candidate.step = None
        return is_next

    def hear(self, checked: Counter[int]) -> None:
        for number, candidate in self._checked:
            candidate.ranks_left -= checked[number]

    def take_proven(self) -> Iterator[list[Source]]:
        """Yields those of each check together, parents first. The caller has to pin what it keeps."""
        proven = []
        while self._checked and not (self._checked[0][1].ranks_left or self._checked[0][1].step):
            proven.append(self._checked.popleft())
        for _, together in itertools.groupby(proven, key=lambda entry: entry[0]):
            yield [source for _, candidate in together for source in candidate.sources]
        for _, candidate in reversed(proven):
            candidate.pins.release()

    def drop_requests(self, request_ids: Container[str]) -> None:
        for candidate in self._all():
            candidate.sources = [s for s in candidate.sources if s.request.request_id not in request_ids]

    def drop_all(self) -> None:
        for candidate in self._all():
            candidate.pins.release()
        self._checked.clear()
        self._unchecked.clear()

    def pins(self) -> Iterator[Pins]:
        return (candidate.pins for candidate in self._all())
