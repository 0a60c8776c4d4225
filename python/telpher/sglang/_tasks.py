"""A job as every rank has it, with the check of the weights that it depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from .. import Chunk, Error, Job
from ..connector.jobs import Running
from ..connector.lockstep import Schedulers
from ..connector.running import errors_by_place, submit
from ..connector.witness import Look


class State(IntEnum):
    """Among the ranks, the greatest holds."""

    GOOD = 0
    FAILED = 1
    NEW_WEIGHTS = 2
    PENDING = 3


@dataclass
class Task:
    running: Running
    epoch: int
    look: Look | None = None
    job: Job | None = None

    def start(self, start: Callable[[list[Chunk]], Job], chunks: list[Chunk]) -> None:
        self.job = submit(start, chunks) if chunks else None

    def check_state(self, wait: bool) -> State:
        if self.look is None or not (wait or self.look.is_done()):
            return State.PENDING
        return State.NEW_WEIGHTS if self.look.saw_change() else State.GOOD

    def job_state(self) -> State:
        if self.job is None:
            return State.FAILED
        if self.job.poll() is None:
            return State.PENDING
        return State.FAILED if self.errors() else State.GOOD

    def errors(self) -> dict[int, Error]:
        return errors_by_place((self.job and self.job.poll()) or ())


def agree(ranks: Schedulers, own: Sequence[State]) -> list[State]:
    return [max(states) for states in zip(*ranks.gather(own), strict=True)]
