"""The connector's half in each of vLLM's workers: runs the scheduler's jobs on one rank's tensors."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .. import CancelledError, Chunk, Error, Identity, Job, Worker
from ._geometry import Geometry
from ._log import logger
from ._messages import Check, Orders, Report, Store
from ._server import connect, disconnect
from ._settings import Settings
from ._watch import Watch

# A reset waits this long for stores, and then cancels them.
_DRAIN_SECONDS = 2


@dataclass
class _Started:
    chunks: list[Chunk]
    # None if it could not even start.
    job: Job | None
    # A load has these.
    request_id: str = ""
    check: Check | None = None
    # vLLM has taken its blocks back, and their ids may be another request's by now.
    abandoned: bool = False


def call_side(worker: Any, slot: int, method: Callable[..., Report], *arguments: object) -> Report:
    """Is what the scheduler's half has vLLM's executor run in each worker, between steps."""
    side = worker.telpher_sides[slot]
    return method(side, *arguments) if side else Report()


class WorkerSide:
    """Jobs follow the work that the current stream holds when they start, and never hold the model up."""

    def __init__(
        self,
        settings: Settings,
        geometry: Geometry,
        identity: Identity,
        pages: Sequence[Sequence[torch.Tensor]],
        rank: int,
        vllm_worker: Any,
    ) -> None:
        self.identity = identity
        self._pages = pages
        self._rank = rank
        self._vllm_worker = vllm_worker
        sides = vars(vllm_worker).setdefault("telpher_sides", [])
        self.slot = len(sides)
        sides.append(self)
        # Only then can vLLM keep the tokens before a failed block: a window would need blocks that it never had.
        self._fails_by_block = len(geometry.groups) == 1 and geometry.groups[0].is_full
        self._loads: dict[int, _Started] = {}
        self._stores: dict[int, _Started] = {}
        self._seen_jobs: set[int] = set()
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self._cache = connect(settings)
        self._namespace = self._cache.namespace(identity)
        self._worker: Worker | None = None
        self.attach()

    def begin_watch(self, config: VllmConfig) -> None:
        """Is for the end of start-up: warming up may still repack weights, and no user can have written to them."""
        if not hasattr(self, "_watch"):
            self._watch = Watch(self._vllm_worker, config)

    def attach(self) -> None:
        self._worker = self._worker or self._namespace.attach(*self._pages, rank=self._rank)

    def detach(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            if self._is_new(load.job):
                job = _submit(self._worker.load, load.chunks) if self._worker and load.chunks else None
                self._loads[load.job] = _Started(load.chunks, job, load.request_id, orders.check)

    def end_step(self, orders: Orders) -> None:
        self._start_stores(orders.stores)
        if orders.check:
            self._watch.start(orders.check)
            self._seen_jobs = {job for job in self._seen_jobs if job >= orders.oldest_job}

    def _start_stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            if self._is_new(store.job):
                job = _submit(self._worker.store, store.chunks) if self._worker and store.chunks else None
                self._stores[store.job] = _Started(store.chunks, job)

    def _is_new(self, job: int) -> bool:
        """A drain may overtake the step that brings a job, which must not start afterwards."""
        is_new = job not in self._seen_jobs
        self._seen_jobs.add(job)
        return is_new

    def finished_loads(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """Reports a load however it ended, since vLLM keeps its blocks until then, but never before its check."""
        results = KVConnectorTransferResults()
        if not self._loads:
            return results
        for load in self._loads.values():
            if load.job and load.request_id in finished_requests:
                load.job.cancel()
        self._watch.collect(self._report)
        for load, errors in self._collect(self._loads):
            results.finished_recving.add(load.request_id)
            if errors and self._fails_by_block and not load.abandoned:
                self._bad_blocks.update(block for place in errors for block in load.chunks[place].blocks)
            elif errors or load.job is None or load.abandoned:
                results.failed_recving.add(load.request_id)
            if causes := [error for error in errors.values() if not isinstance(error, CancelledError)]:
                logger.warning("Telpher could not load %d chunks, which vLLM recomputes: %s", len(causes), causes[0])
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_report(self) -> Report:
        # vLLM's warm-up takes steps too.
        if hasattr(self, "_watch"):
            self._watch.collect(self._report)
        for _, errors in self._collect(self._stores):
            for kind in {type(error).__name__ for error in errors.values()}:
                # While the server is down, every step would say so.
                logger.warning_once("Telpher dropped a store with %s, and only counts further ones", kind)
        report, self._report = self._report, Report()
        return report

    def _collect(self, jobs: dict[int, _Started]) -> Iterator[tuple[_Started, dict[int, Error]]]:
        """Yields each job that has ended, with the errors of its chunks by their place."""
        for number, started in list(jobs.items()):
            if started.check and not started.abandoned and not self._watch.has_ended(started.check):
                continue
            if (results := started.job.poll() if started.job else []) is None:
                continue
            del jobs[number]
            errors = {place: result.error for place, result in enumerate(results) if result.error}
            self._report.ended[number] = 1
            if errors or started.job is None:
                self._report.failed.add(number)
            yield started, errors

    # The scheduler calls these between steps.

    def end_checks(self) -> Report:
        self._watch.collect(self._report, wait=True)
        return self.take_report()

    def store(self, stores: Sequence[Store]) -> Report:
        self._start_stores(stores)
        return self.take_report()

    def drain(self, stores: Sequence[Store], voided: Orders) -> Report:
        """Returns once no job can touch a block. Those in voided fail, unless they have started."""
        self._start_stores([*stores, *voided.stores])
        self.start_loads(voided)
        for load in self._loads.values():
            load.abandoned = True
        _end([load.job for load in self._loads.values() if load.job], 0)
        _end([store.job for store in self._stores.values() if store.job], _DRAIN_SECONDS)
        self._vllm_worker.synchronize_device()
        return self.take_report()

    def read_weights(self) -> Report:
        self._watch.read_all(self._report)
        return self.take_report()

    def close(self) -> None:
        disconnect(self._cache)
        self._vllm_worker.telpher_sides[self.slot] = None


def _submit(start: Callable[[list[Chunk]], Job], chunks: list[Chunk]) -> Job | None:
    try:
        return start(chunks)
    except Error as error:
        logger.warning("Telpher could not start a job: %s", error)
        return None


def _end(jobs: Sequence[Job], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for job in jobs:
        with suppress(TimeoutError):
            job.wait(max(0, deadline - time.monotonic()), check=False)
        job.cancel()
    for job in jobs:
        job.wait(check=False)
