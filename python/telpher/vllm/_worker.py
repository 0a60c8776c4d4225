"""The connector's half in each of vLLM's workers: runs the scheduler's jobs on one rank's tensors."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .. import Chunk, Error, Job, Worker
from ..connector.arrivals import Arrival
from ..connector.candidates import Check
from ..connector.geometry import Geometry
from ..connector.hooks import intercept
from ..connector.jobs import Load, Store
from ..connector.pulse import Pulse
from ..connector.running import end, errors_by_place, log_drops, log_failures, submit
from ..connector.server import connect, disconnect
from ..connector.settings import Settings
from ..connector.split import Split, is_described
from ._layers import Gate
from ._layout import Pages
from ._lockstep import schedulers_of
from ._log import logger
from ._messages import Orders, Report
from ._migration import OldLoader
from ._reserve import most_ram_bytes, release
from ._watch import Watch

# A reset waits this long for stores, and then cancels them.
_DRAIN_SECONDS = 2


@dataclass
class _Started:
    chunks: list[Chunk]
    # None if it has not started.
    job: Job | Arrival | None
    # The worker's stage has no layer of its chunks, so there is nothing to start.
    is_needless: bool
    # A load has these.
    request_id: str = ""
    check: Check | None = None
    patience: float = 0
    # A step may have read its blocks too early.
    spoiled: bool = False
    # vLLM has taken its blocks back, and their ids may be another request's by now.
    abandoned: bool = False

    def could_not_start(self) -> bool:
        return self.job is None and not self.is_needless


def call_side(worker: Any, slot: int, method: Callable[..., Report], *arguments: object) -> Report:
    """Is what the scheduler's half has vLLM's executor run in each worker, between two launches."""
    side = worker.telpher_sides[slot]
    return method(side, *arguments) if side else Report()


class WorkerSide:
    """Jobs follow the work that the current stream holds when they start, unless the orders let them overtake it."""

    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        geometry: Geometry,
        pages: Pages,
        rows: Pages,
        old: OldLoader,
        gate: Gate,
        vllm_worker: Any,
    ) -> None:
        """The pages and the rows are the same memory. Which of them counts depends on the other workers too."""
        self.name = secrets.token_hex(16)
        self.gate = gate
        self.old = old
        self._config = config
        self._settings = settings
        self._pages = pages
        self._rows = rows
        self._vllm_worker = vllm_worker
        sides = vars(vllm_worker).setdefault("telpher_sides", [])
        self.slot = len(sides)
        sides.append(self)
        # Only then can vLLM keep the tokens before a failed block: a window would need blocks that it never had.
        self._fails_by_block = len(geometry.groups) == 1 and geometry.groups[0].is_full
        # Another scheduler may have given the same tokens other blocks.
        self._fails_by_block &= schedulers_of(config) == 1
        # The loads whose orders have yet to come.
        self._ahead: dict[int, _Started] = {}
        self._loads: dict[int, _Started] = {}
        # The loads that a step may wait for. The scheduler tells vLLM of their end, since it may do so early.
        self._overlapped: dict[int, _Started] = {}
        self._awaited: list[int] = []
        self._unfinished: list[_Started] = []
        self._stores: dict[int, _Started] = {}
        self._seen_jobs: set[int] = set()
        self._report = Report()
        self._bad_blocks: set[int] = set()
        self.most_ram_bytes = most_ram_bytes(vllm_worker, settings)
        self._cache = connect(settings, self.most_ram_bytes)
        self._worker: Worker | None = None
        self._pulse: Pulse | None = None
        self._has_joined = False
        self._reports_with_steps = True
        self._suspects_change = False

    def join(self, names: Sequence[str], split: Split, reports_with_steps: bool) -> Report:
        """Is for the end of start-up: warming up may still repack weights, and no user can have written to them."""
        self._seat = split.seats[names.index(self.name)]
        self._is_first = self.name == names[0]
        self._reports_with_steps = reports_with_steps
        self._namespace = self._cache.namespace(self._seat.identity)
        if is_described(split.whole):
            self._pages = self._rows
        if split.has_several_hosts():
            self._pulse = Pulse(self._cache)
        release(self._vllm_worker, self._settings)
        self._watch = Watch(self._vllm_worker, self._config, split.whole.weights, split.has_several_hosts())
        intercept(self._vllm_worker, "execute_model", self._execute)
        self._has_joined = True
        self.attach()
        return Report()

    def count_layers(self) -> int:
        pages = self._rows if self._rows.layers else self._pages
        return max(1, len({layer for layers in pages.layers for layer in layers})) if self.gate.hides_loads() else 1

    def attach(self) -> None:
        if self._has_joined and not self._worker:
            seat = self._seat
            tensors, layers = map(seat.arrange, self._pages)
            self._worker = self._namespace.attach(*tensors, rank=seat.rank, stage=seat.stage, layers=layers)

    def detach(self) -> None:
        self.old.detach()
        if self._worker:
            self._worker.close()
        self._worker = None

    def _execute(self, execute: Callable[..., object], step: Any, *arguments: object) -> object:
        """vLLM calls the connector only once it has prepared the step's inputs, or has launched all of it."""
        if self._suspects_change:
            self._read_weights()
        if isinstance(orders := step.kv_connector_metadata, Orders):
            self._start_stores([store for store in orders.stores if store.overtakes])
            if orders.loads_overtake:
                self._start_loads(orders)
        return execute(step, *arguments)

    def _start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            if self._is_new(load.job):
                started = self._ahead.pop(load.job, None) or self._start_load(load, orders.loads_overtake)
                started.check = orders.early_check or orders.check
                (self._loads if load.patience is None else self._overlapped)[load.job] = started

    def start_ahead(self, load: Load) -> Report:
        """Is for a load that may overtake, while its step is still being scheduled."""
        if not self._suspects_change:
            self._ahead[load.job] = self._start_load(load, overtakes=True)
        return Report()

    def _start_load(self, load: Load, overtakes: bool) -> _Started:
        chunks = self._seat.own(load.chunks)
        job = self._submit_load(self._worker, chunks, load, overtakes) if self._worker and chunks else None
        return _Started(chunks, job, bool(load.chunks and not chunks), load.request_id, patience=load.patience or 0)

    def _submit_load(self, worker: Worker, chunks: list[Chunk], load: Load, overtakes: bool) -> Job | Arrival | None:
        stream: Any = False if overtakes else None
        if not load.wait:
            saves = load.saved_seconds if self._is_first else 0
            old = partial(self.old.load, self._cache, self._seat.rank)
            start: Callable[..., Job] = old if load.is_old else worker.load
            by_layer = load.patience is not None
            return submit(partial(start, by_layer=by_layer, stream=stream, tenant=load.tenant, saves=saves), chunks)
        if stream is None and worker.device != "host":
            # Each thread has a current stream of its own.
            stream = torch.cuda.current_stream(worker.device)
        start = partial(worker.load, stream=stream, tenant=load.tenant)
        return Arrival(self._namespace, load.tenant, start, chunks, load.wait)

    def zero(self, blocks: Sequence[tuple[int, int]]) -> None:
        for group, block in blocks:
            for tensor in self._pages.tensors[group]:
                tensor[block].zero_()

    def begin_step(self, orders: Orders, forward_context: object) -> None:
        """Comes before the forward pass if that has to wait for a load, and otherwise after it."""
        self._start_loads(orders)
        if orders.early_check:
            self._watch.start(orders.early_check)
        self._awaited = orders.awaited
        self._unfinished = [load for load in self._unreported(orders.awaited) if load.job and load.job.poll() is None]
        if not orders.loads_overtake and (checks := [load.check.number for load in self._unfinished if load.check]):
            # A load follows no more work than its check. However long that takes, it must not use up the patience.
            self._watch.collect(self._report, wait_until=max(checks))
        jobs = [
            (load.job, load.patience) for load in self._unfinished if load.job and not isinstance(load.job, Arrival)
        ]
        self.gate.open(jobs, forward_context)

    def _unreported(self, jobs: Sequence[int]) -> list[_Started]:
        return [self._overlapped[job] for job in jobs if job in self._overlapped]

    def end_forward(self) -> None:
        if not self.gate.close():
            for load in self._unfinished:
                load.spoiled = True

    def end_step(self, orders: Orders) -> None:
        self._start_stores(orders.stores)
        if orders.check:
            self._watch.start(orders.check)
        elif orders.glance:
            self._watch.glance()
        if orders.check or orders.early_check:
            self._seen_jobs = {job for job in self._seen_jobs if job >= orders.oldest_job}

    def _start_stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            if self._is_new(store.job):
                chunks, stream = self._seat.own(store.chunks), False if store.overtakes else None
                job = None
                if self._worker and chunks:
                    start = partial(self._worker.store, stream=stream, tenant=store.tenant, ttl=store.ttl)
                    job = submit(start, chunks)
                self._stores[store.job] = _Started(chunks, job, bool(store.chunks and not chunks))

    def _is_new(self, job: int) -> bool:
        """A drain may overtake the step that brings a job, which must not start afterwards."""
        is_new = job not in self._seen_jobs
        self._seen_jobs.add(job)
        return is_new

    def finished_loads(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """Reports a load however it ended, since vLLM keeps its blocks until then, but never before its check."""
        results = KVConnectorTransferResults()
        for load in *self._loads.values(), *self._overlapped.values():
            if load.job and load.request_id in finished_requests:
                load.job.cancel()
        if not self._loads:
            return results
        self._watch.collect(self._report)
        for load, errors in self._collect(self._loads):
            results.finished_recving.add(load.request_id)
            if errors and self._fails_by_block and not load.abandoned:
                self._bad_blocks.update(block for place in errors for block in load.chunks[place].blocks)
            elif errors or load.could_not_start() or load.abandoned:
                results.failed_recving.add(load.request_id)
            log_failures(errors)
        return results

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def report_with_step(self) -> Report:
        """A later report must not overtake this one, so a scheduler that asks for some has to ask for all."""
        return self.take_report(self._awaited) if self._reports_with_steps else Report()

    def take_report(self, awaited: Sequence[int] = ()) -> Report:
        """Waits for the loads that a step has read, since its output is of no use until they have succeeded."""
        for load in self._unreported(awaited):
            end([load.job] if load.job else [], load.patience)
            if load.check:
                self._watch.collect(self._report, wait_until=load.check.number)
        # vLLM's warm-up takes steps too.
        if self._has_joined:
            self._watch.collect(self._report)
        for _, errors in self._collect(self._overlapped):
            log_failures(errors)
        for _, errors in self._collect(self._stores):
            log_drops(errors)
        report, self._report = self._report, Report()
        return report

    def _collect(self, jobs: dict[int, _Started]) -> Iterator[tuple[_Started, dict[int, Error]]]:
        """Yields each job that has ended, with the errors of its chunks by their place."""
        if jobs and self._pulse and self._pulse.has_stopped():
            logger.warning_once("Telpher gives up its jobs while this host's server does not answer")
            end([started.job for started in jobs.values() if started.job], 0)
        for number, started in list(jobs.items()):
            if started.check and not started.abandoned and not self._watch.has_ended(started.check):
                continue
            if (results := started.job.poll() if started.job else []) is None:
                continue
            del jobs[number]
            errors = errors_by_place(results)
            self._report.ended[number] = 1
            if errors or started.could_not_start() or started.spoiled:
                self._report.failed.add(number)
            yield started, errors

    # The scheduler calls these between steps.

    def end_checks(self, last: Check | None) -> Report:
        if last:
            self._watch.start(last)
        self._watch.collect(self._report, wait_until=math.inf)
        return self.take_report()

    def store(self, stores: Sequence[Store]) -> Report:
        self._start_stores(stores)
        return self.take_report()

    def drain(self, stores: Sequence[Store], voided: Orders) -> Report:
        """Returns once no job can touch a block. Those in voided fail, unless they have started."""
        self._start_stores([*stores, *voided.stores])
        self._start_loads(voided)
        loads = [*self._loads.values(), *self._overlapped.values()]
        for load in loads:
            load.abandoned = True
        end([load.job for load in loads if load.job], 0)
        end([store.job for store in self._stores.values() if store.job], _DRAIN_SECONDS)
        self._vllm_worker.synchronize_device()
        return self.take_report()

    def take_snapshot(self) -> Report:
        self._watch.take_snapshot()
        return Report()

    def suspect_change(self) -> Report:
        """Is for before a user's call. Unless read_weights comes first, the next step reads them."""
        self._suspects_change = True
        self._watch.expect_write()
        return Report()

    def read_weights(self) -> Report:
        self._read_weights()
        return self.take_report()

    def _read_weights(self) -> None:
        # Whatever prompted this may have written to the cache too, and no load must overtake that.
        self._vllm_worker.synchronize_device()
        self._watch.read_all(self._report)
        self._suspects_change = False

    def close(self) -> None:
        disconnect(self._cache)
        self._vllm_worker.telpher_sides[self.slot] = None
