"""Loads a hit within the step that admits its request, or before that while other requests run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..connector.jobs import Running, patience_seconds
from ..connector.progress import Progress
from ..connector.running import end, log_failures
from ..connector.ways import Way
from ._gate import Gate
from ._link import Link
from ._retries import Retries
from ._streams import computing
from ._tasks import State, Task, agree
from ._tree import Graft, tables_of


@dataclass
class _Load:
    request: Any
    progress: Progress
    task: Task
    # Only a load before its step has this.
    graft: Graft | None


class Loads:
    def __init__(self, link: Link, gate: Gate, retries: Retries) -> None:
        self._link = link
        self._gate = gate
        self._retries = retries
        self._before: dict[Any, _Load] = {}
        self._within: list[_Load] = []
        self._admitted: Any = None

    def __len__(self) -> int:
        """Counts those before their step."""
        return len(self._before)

    def is_loading(self, request: Any) -> bool:
        return request in self._before

    def covers(self, progress: Progress, start: int) -> bool:
        """Says whether another request's load is bringing that token of this one into the tree."""
        number = start // self._link.geometry.chunk_tokens
        key = progress.chain.keys[number : number + 1]
        others = (load.progress for load in self._before.values())
        return bool(key) and any(start in one.loaded and one.chain.keys[number : number + 1] == key for one in others)

    def queued_until(self) -> float:
        return max((load.progress.arrival for load in (*self._before.values(), *self._within)), default=0)

    def are_in_step(self) -> bool:
        """Says whether the step that is being scheduled has any."""
        return bool(self._within)

    def step_arrival(self) -> float:
        """Returns when the loads of the step that is being scheduled should end, or 0."""
        return max((load.progress.arrival for load in self._within), default=0)

    def load_back(self, load_back: Callable[[Any], Any], request: Any) -> Any:
        """SGLang has found room for the whole request. None tells it not to admit the request yet."""
        progress = self._link.progress_of(request)
        assert progress is not None
        assert progress.hit is not None
        if progress.way is Way.WITHIN:
            self._admitted = request
            return load_back(request)
        graft = Graft(self._link.tree, request, progress.hit.end)
        if graft.allocate() and (load := self._start(request, graft.transfers, graft)):
            load.task.look = self._link.look()
            self._before[request] = load
            return None
        graft.discard()
        return 0, request.last_node

    def start_within(self, transfers: Sequence[Any]) -> bool:
        """Starts at once, and so runs while SGLang prepares the step."""
        request, self._admitted = self._admitted, None
        if load := self._start(request, transfers, None):
            self._within.append(load)
        return load is not None

    def _start(self, request: Any, transfers: Sequence[Any], graft: Graft | None) -> _Load | None:
        link, progress = self._link, self._link.progress_of(request)
        assert progress is not None
        assert progress.hit is not None
        assert link.worker is not None
        hit = progress.hit
        # Reading the slots' ids waits for the scheduler's stream, which leaves only the forward passes to follow.
        if not (sources := progress.to_load(hit, tables_of(link.pools, transfers, hit.end), link.finder)):
            return None
        chunks = [source.chunk for source in sources]
        running = Running(0, sources, link.ranks.count, link.ranks.now(), request_id=request.rid, hit=hit)
        running.patience = patience_seconds(link.finder.bytes_of(chunks))
        running.holds = link.finder.hold(chunks, progress.chain.tenant) if graft and link.rank == 0 else []
        task = Task(running, link.keys.epoch)
        saves = 0 if link.rank else hit.saved_seconds / len(link.split.places)
        load = partial(link.worker.load, by_layer=graft is None, tenant=progress.chain.tenant, saves=saves)
        with computing(link.scheduler):
            task.start(load, link.seat.own(chunks))
        progress.loaded = range(hit.start, hit.end)
        return _Load(request, progress, task, graft)

    def check_weights(self) -> None:
        """Is for when the step has all its loads, which share one check."""
        look = self._link.look() if self._within else None
        for load in self._within:
            load.task.look = look

    def begin_step(self) -> None:
        if tasks := [load.task for load in self._within]:
            self._gate.open([(task.job, task.running.patience or 0) for task in tasks if task.job], tasks[0].look)

    def end_step(self) -> None:
        """The step has been launched, and nothing may rest on it until its loads are known to have succeeded."""
        loads, self._within, was_heard = self._within, [], self._gate.close()
        for task in (load.task for load in loads):
            end([task.job] if task.job else [], task.running.patience or 0)
        own = [max(load.task.job_state(), load.task.check_state(wait=True), State(not was_heard)) for load in loads]
        for load, state in zip(loads, agree(self._link.ranks, own), strict=True):
            if not self._end(load, state, Way.WITHIN):
                self._retries.void(load.request)

    def advance(self, wait: bool = False) -> None:
        """Hands the loads that have ended to the tree."""
        if not self._before:
            return
        loads = list(self._before.values())
        own = [max(load.task.job_state(), load.task.check_state(wait)) for load in loads]
        for load, state in zip(loads, agree(self._link.ranks, own), strict=True):
            assert load.graft is not None
            if state is State.PENDING:
                continue
            del self._before[load.request]
            if self._end(load, state, Way.BEFORE):
                load.graft.insert()
                loaded = load.progress.loaded
                load.request.storage_hit_start, load.request.storage_hit_length = loaded.start, len(loaded)
            else:
                load.graft.discard()

    def _end(self, load: _Load, state: State, way: Way) -> bool:
        link, task = self._link, load.task
        for hold in task.running.holds:
            hold.release()
        log_failures(task.errors())
        if state is State.NEW_WEIGHTS and task.epoch == link.keys.epoch:
            link.note_new_weights()
        task.running.failed = state is not State.GOOD or link.progress_of(load.request) is not load.progress
        if task.running.failed:
            load.progress.distrust()
            load.progress.loaded = range(0)
        link.count(task.running, way)
        return not task.running.failed

    def cancel(self, request_id: str) -> bool:
        """Returns whether the request had a load in the step that is being scheduled."""
        within = [load for load in self._within if load.request.rid == request_id]
        for load in *within, *(load for load in self._before.values() if load.request.rid == request_id):
            self._abandon(load)
        return bool(within)

    def cancel_all(self) -> None:
        for load in list(self._before.values()):
            self._abandon(load)

    def _abandon(self, load: _Load) -> None:
        """The request may try again."""
        end([load.task.job] if load.task.job else [], 0)
        for hold in load.task.running.holds:
            hold.release()
        load.progress.loaded = range(0)
        if load.graft:
            del self._before[load.request]
            load.graft.discard()
        else:
            self._within.remove(load)
