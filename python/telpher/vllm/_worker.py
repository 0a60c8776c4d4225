"""The connector's half in each of vLLM's workers: runs the scheduler's jobs on one rank's tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .. import CancelledError, Chunk, Error, Identity, Job, Worker
from ._geometry import Geometry
from ._log import logger
from ._messages import Load, Report, Store
from ._server import connect, disconnect
from ._settings import Settings


class _Started(NamedTuple):
    chunks: list[Chunk]
    # None if it could not even start.
    job: Job | None
    request_id: str = ""


class WorkerSide:
    """Jobs follow the work that the current stream holds when they start, and never hold the model up."""

    def __init__(
        self,
        settings: Settings,
        geometry: Geometry,
        identity: Identity,
        pages: Sequence[Sequence[torch.Tensor]],
        rank: int,
    ) -> None:
        self.identity = identity
        self._pages = pages
        self._rank = rank
        # Only then can vLLM keep the tokens before a failed block: a window would need blocks that it never had.
        self._fails_by_block = len(geometry.groups) == 1 and geometry.groups[0].is_full
        self._loads: dict[int, _Started] = {}
        self._stores: dict[int, _Started] = {}
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self._cache = connect(settings)
        self._namespace = self._cache.namespace(identity)
        self._worker: Worker | None = None
        self.attach()

    def attach(self) -> None:
        self._worker = self._worker or self._namespace.attach(*self._pages, rank=self._rank)

    def detach(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def load(self, load: Load) -> None:
        job = _submit(self._worker.load, load.chunks) if self._worker and load.chunks else None
        self._loads[load.job] = _Started(load.chunks, job, load.request_id)

    def store(self, store: Store) -> None:
        job = _submit(self._worker.store, store.chunks) if self._worker else None
        self._stores[store.job] = _Started(store.chunks, job)

    def finished_loads(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """Reports a load however it ended, since vLLM keeps its blocks until then."""
        for load in self._loads.values():
            if load.job and load.request_id in finished_requests:
                load.job.cancel()
        results = KVConnectorTransferResults()
        for load, errors in self._collect(self._loads):
            results.finished_recving.add(load.request_id)
            if errors and self._fails_by_block:
                self._bad_blocks.update(block for place in errors for block in load.chunks[place].blocks)
            elif errors or load.job is None:
                results.failed_recving.add(load.request_id)
            if causes := [error for error in errors.values() if not isinstance(error, CancelledError)]:
                logger.warning("Telpher could not load %d chunks, which vLLM recomputes: %s", len(causes), causes[0])
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_report(self) -> Report | None:
        for _, errors in self._collect(self._stores):
            for kind in {type(error).__name__ for error in errors.values()}:
                # While the server is down, every step would say so.
                logger.warning_once("Telpher dropped a store with %s, and only counts further ones", kind)
        report, self._report = self._report, Report()
        return report if report.ended else None

    def _collect(self, jobs: dict[int, _Started]) -> Iterator[tuple[_Started, dict[int, Error]]]:
        """Yields each job that has ended, with the errors of its chunks by their place."""
        for number, started in list(jobs.items()):
            if (results := started.job.poll() if started.job else []) is None:
                continue
            del jobs[number]
            errors = {place: result.error for place, result in enumerate(results) if result.error}
            self._report.ended[number] = 1
            if errors or started.job is None:
                self._report.failed.add(number)
            yield started, errors

    def close(self) -> None:
        disconnect(self._cache)


def _submit(start: Callable[[list[Chunk]], Job], chunks: list[Chunk]) -> Job | None:
    try:
        return start(chunks)
    except Error as error:
        logger.warning("Telpher could not start a job: %s", error)
        return None
