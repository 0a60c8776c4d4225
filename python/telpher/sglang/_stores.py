"""Stores what a request has put into SGLang's tree, once every rank has found its weights unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..connector.jobs import LATE_SECONDS, Running
from ..connector.log import warn_once
from ..connector.progress import Progress, Source
from ..connector.running import end, log_drops
from ..connector.steering import follow_up
from ._link import Link
from ._tasks import State, Task, agree
from ._tree import Branch, Pinned


@dataclass
class _Store:
    task: Task
    pinned: Pinned
    has_started: bool = False

    def state(self, epoch: int, wait: bool) -> State:
        if self.has_started:
            return self.task.job_state()
        if self.task.epoch != epoch:
            # Its check may have compared the new weights with themselves, or sampled past the change.
            return State.FAILED
        return self.task.check_state(wait) if wait or self.pinned.has_ids() else State.PENDING


class Stores:
    """SGLang's own offloads go by the tree's nodes, which end anywhere and do not say whose they are."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stores: list[_Store] = []

    def __bool__(self) -> bool:
        return bool(self._stores)

    def follow_insert(self, insert: Callable[..., None], request: Any, **options: object) -> None:
        """Only takes note, since the request's first token is waiting to be sent."""
        insert(request, **options)
        link = self._link
        if link.is_stale:
            warn_once("Telpher stores nothing until /flush_cache, since SGLang's cache has the KV of earlier weights")
        elif link.worker and not self._is_late() and (progress := link.progress_of(request)):
            branch = Branch(link.tree, link.pools, request.last_node)
            if sources := self._new_chunks(progress, request, branch):
                task = Task(Running(0, sources, link.ranks.count, link.ranks.now()), link.keys.epoch)
                self._stores.append(_Store(task, branch.pin(sources)))

    def _new_chunks(self, progress: Progress, request: Any, branch: Branch) -> list[Source]:
        geometry, is_finished = self._link.geometry, request.finished()
        progress.chain.extend()
        # SGLang may replace a request's last token after it has launched the step that computes it.
        settled = len(request.origin_input_ids) + max(0, len(request.output_ids) - 1)
        final = min(branch.end, settled, progress.chain.known_tokens(), progress.limits.store_tokens)
        chunks = max(progress.next_chunk, final // geometry.chunk_tokens)
        sources = list(progress.to_store(chunks, branch.positions))
        progress.next_chunk = chunks
        for group, shape in enumerate(geometry.groups):
            if shape.is_state and final and (block := branch.positions(group, shape.kept(chunks - 1))):
                sources += filter(None, [progress.state_to_store(group, block[0], final)])
        if is_finished or final == progress.limits.store_tokens:
            sources += progress.short_to_store(final - final % geometry.aligned_tokens, branch.positions, False) or ()
        return sources

    def _is_late(self) -> bool:
        oldest = next((store for store in self._stores if store.has_started), None)
        return oldest is not None and self._link.ranks.now() - oldest.task.running.began > LATE_SECONDS

    def advance(self, wait: bool = False) -> None:
        """With wait, it waits for the checks, but not for the jobs."""
        if not self._stores:
            return
        link = self._link
        if unchecked := [store.task for store in self._stores if store.task.look is None]:
            look = link.look()
            for task in unchecked:
                task.look = look
        stores, self._stores = self._stores, []
        states = agree(link.ranks, [store.state(link.keys.epoch, wait) for store in stores])
        for store, state in zip(stores, states, strict=True):
            if state is State.GOOD and not store.has_started:
                self._start(store)
            elif state is not State.PENDING:
                self._end(store, state)
                continue
            self._stores.append(store)

    def _start(self, store: _Store) -> None:
        link = self._link
        assert link.worker is not None
        store.has_started, store.task.running.began = True, link.ranks.now()
        progress = store.task.running.sources[0].progress
        # The check has followed every step that writes to these pages.
        start = partial(link.worker.store, stream=False, tenant=progress.chain.tenant, ttl=progress.hints.ttl_seconds)
        store.task.start(start, link.seat.own(store.pinned.chunks()))

    def _end(self, store: _Store, state: State) -> None:
        link, task = self._link, store.task
        store.pinned.release()
        if state is State.NEW_WEIGHTS and task.epoch == link.keys.epoch:
            link.note_new_weights()
        if store.has_started:
            task.running.failed = state is State.FAILED
            link.count(task.running)
            follow_up(task.running.sources)
            log_drops(task.errors())

    def drain(self) -> None:
        """Returns once no slot is pinned. It cancels the stores that become late."""
        self.advance(wait=True)
        end([store.task.job for store in self._stores if store.task.job], LATE_SECONDS)
        self.advance()
