"""What the scheduler's half needs of vLLM's engine core, beyond the connector interface."""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import chain
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType
from vllm.v1.request import Request, RequestStatus

from ..connector.lockstep import Schedulers
from . import _internals as internals
from ._messages import Report
from ._provenance import LOADED_BY_TELPHER
from ._worker import call_side


class Engine:
    def __init__(self, core: Any, slot: int, schedulers: Schedulers) -> None:
        self.core = core
        self.scheduler = core.scheduler
        self.schedulers = schedulers
        self._slot = slot

    def call_workers(self, method: Callable[..., Report], *arguments: object) -> Report:
        """Runs a method of WorkerSide on every rank, after the steps that they have been sent."""
        return reduce(Report.aggregate, self.schedulers.gather(self.call_own_workers(method, *arguments)))

    def call_own_workers(self, method: Callable[..., Report], *arguments: object) -> Report:
        """Leaves out those of any other scheduler."""
        reports: list[Report] = self.core.model_executor.collective_rpc(
            call_side, args=(self._slot, method, *arguments)
        )
        return reduce(Report.aggregate, reports)

    def is_in_callers_process(self) -> bool:
        return not hasattr(self.core, "run_busy_loop")

    def wake(self) -> None:
        """Makes an idle engine go round its loop once. It may be called from any thread."""
        if not self.is_in_callers_process():
            self.core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def send_stats(self) -> None:
        """Does between steps what vLLM does after each."""
        if stats := self.scheduler.make_stats(kv_connector_stats=self.scheduler.connector.get_kv_connector_stats()):
            self.core.output_queue.put_nowait((0, EngineCoreOutputs(scheduler_stats=stats)))

    def queue(self) -> Iterable[Request]:
        """Yields the requests that have no blocks yet, the next first."""
        return chain(self.scheduler.async_kv_waiting, self.scheduler.waiting)

    def has_worker_in_process(self) -> bool:
        """A call to such a worker does not queue behind the steps under way."""
        return bool(self.scheduler.parallel_config.distributed_executor_backend == "uni")

    def has_stopped_stepping(self) -> bool:
        """An engine in its caller's process takes no step without a request, whatever a connector has left to do."""
        return self.is_in_callers_process() and not self.scheduler.has_unfinished_requests()

    def is_paused(self) -> bool:
        return bool(self.scheduler.pause_state != PauseState.UNPAUSED)

    def may_lack_blocks(self) -> bool:
        """Says whether a request has been left waiting, though the batch had a place for it."""
        scheduler = self.scheduler
        return bool(scheduler.prefill_capacity_bound and len(scheduler.running) < scheduler.max_num_active_reqs)

    def has_requests_under_way(self) -> bool:
        """Without Telpher, a request that loads would be running."""
        return bool(self.scheduler.running) or any(not request.is_finished() for request in self._loaders())

    def ready_requests(self) -> list[Request]:
        """Returns those that have blocks, and wait for nothing but their turn."""
        scheduler = self.scheduler
        loaded = [
            request
            for request in scheduler.kv_holding_waiting
            if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS
            or request.request_id in scheduler.finished_recving_kv_req_ids
        ]
        return [*scheduler.running, *loaded]

    def end_load(self, request_id: str) -> None:
        internals.end_load(self.scheduler, request_id)

    def cache_blocks(self, request: Request) -> None:
        """Makes up for what was left out when its blocks were allocated."""
        if request.status == RequestStatus.RUNNING:
            self.scheduler.kv_cache_manager.cache_blocks(request, min(request.num_computed_tokens, request.num_tokens))

    def recompute(self, request: Request) -> None:
        """Starts a request again, and drops whatever the steps under way will say of it."""
        scheduler = self.scheduler
        if request.prefill_stats:
            request.prefill_stats.set(request.num_prompt_tokens, 0, 0)
        if request.status == RequestStatus.RUNNING:
            internals.preempt(scheduler, request)
        elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            self.fail_load(request.request_id)
        elif not request.is_finished():
            request.drop_stale_output = True
            internals.take_blocks_back(scheduler, request)

    def fail_load(self, request_id: str) -> None:
        internals.fail_load(self.scheduler, request_id)

    def reset_drained(self, reset: Callable[[], bool]) -> bool:
        """Resets, after taking back the blocks that only a connector keeps in use. No job may be touching them."""
        scheduler, manager = self.scheduler, self.scheduler.kv_cache_manager
        for request in self._loaders():
            self.fail_load(request.request_id)
            internals.take_blocks_back(scheduler, request)
        # vLLM keeps a step's blocks from a connector's loads until it has the step's output. The device is idle now.
        while scheduler.deferred_frees:
            manager.block_pool.free_blocks(reversed(scheduler.deferred_frees.popleft()[1]))
        defers, scheduler.defer_block_free = scheduler.defer_block_free, False
        try:
            return reset()
        finally:
            scheduler.defer_block_free = defers

    def _loaders(self) -> list[Request]:
        """Returns the requests that have blocks for a load and have not run since, even if they were aborted."""
        return [request for request in LOADED_BY_TELPHER if self._has_yet_to_run(request)]

    def _has_yet_to_run(self, request: Request) -> bool:
        if self.scheduler.requests.get(request.request_id) is not request:
            return False
        # Any other that has finished keeps its blocks for another connector.
        if request.is_finished():
            return internals.was_aborted_in_a_load(self.scheduler, request)
        return bool(request.status != RequestStatus.RUNNING and internals.holds_blocks(self.scheduler, request))
