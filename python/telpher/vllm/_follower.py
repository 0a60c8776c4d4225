"""Acts on what vLLM's engine does without telling its connector: outputs, resets, users' calls, coming to rest."""

from collections.abc import Callable
from functools import partial

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ..connector.candidates import Check
from ..connector.hooks import intercept
from ._engine import Engine
from ._internals import READINESS_PROBE, intercept_rest
from ._lockstep import Outputs
from ._messages import Orders, Report
from ._scheduler import SchedulerSide
from ._support import shares_experts
from ._worker import WorkerSide


class Follower:
    def __init__(self, engine: Engine, side: SchedulerSide) -> None:
        self._engine = engine
        self._side = side
        self._outputs = Outputs(engine.schedulers, engine.scheduler.requests) if engine.schedulers.count > 1 else None

    def start(self) -> None:
        scheduler = self._engine.scheduler
        intercept(scheduler, "update_from_output", self._take_output)
        intercept(scheduler, "reset_prefix_cache", self._reset)
        intercept(scheduler, "reset_encoder_cache", self._reset_media)
        intercept(scheduler, "set_pause_state", self._pause_or_resume)
        intercept(self._engine.core, "collective_rpc", self._call_own_worker if self._outputs else self._call_workers)
        # A stop string ends a request this way, after its step.
        intercept(self._engine.core, "abort_requests", self._abort)
        if shares_experts(scheduler.vllm_config):
            intercept(self._engine.core, "execute_dummy_batch", self._serve_neighbours)
        if not self._engine.is_in_callers_process():
            intercept_rest(self._engine.core, self._rest)

    def _rest(self, rest: Callable[[], None]) -> None:
        rest()
        if self._side.counts.has_news():
            self._engine.send_stats()

    def _take_output(self, update: Callable[..., object], step: SchedulerOutput, output: ModelRunnerOutput) -> object:
        if self._outputs:
            expects_news = self._side.jobs or self._side.candidates or step.kv_connector_metadata.check
            output = self._outputs.join(output, bool(expects_news))
        is_next = self._side.accept(step, output)
        if self._side.asks_for_reports or self._side.has_unproven_loads():
            self._judge_loads(step, output)
        outputs = update(step, output)
        if not is_next:
            # Chunks that wait may rest on the step that failed, and its jobs may never have started.
            self._drain()
        self._side.store_proven()
        self._hurry_handovers()
        self._store_if_at_rest()
        self._side.let_join()
        return outputs

    def _judge_loads(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Hears the workers before vLLM takes the step's tokens. It would pass their report on only afterwards."""
        # In recovering from a fault, vLLM makes up a step without orders.
        awaited = orders.awaited if (orders := step.kv_connector_metadata) else []
        if self._side.asks_for_reports:
            self._side.hear(self._engine.call_workers(WorkerSide.take_report, awaited))
        elif (news := output.kv_connector_output) and isinstance(report := news.kv_connector_worker_meta, Report):
            news.kv_connector_worker_meta = None
            self._side.hear(report)
        if self._side.has_unproven_loads(awaited):
            self._drain()

    def _serve_neighbours(self, execute: Callable[[], None]) -> None:
        """An engine without requests still runs its experts for the others, and no step would check them."""
        execute()
        # A call that failed has left this to a step.
        self._read_weights()
        side = self._side
        if not side.suspects_change and self._engine.schedulers.decide(side.pace.is_due):
            self._end_checks(side.check(between_steps=True))

    def _abort(self, abort: Callable[[list[str]], None], request_ids: list[str]) -> None:
        abort(request_ids)
        self._store_if_at_rest()

    def _hurry_handovers(self) -> None:
        """Through the steps, a check's result and then the stores could each take as long as another prefill."""
        side, engine = self._side, self._engine
        if not side.is_handing_over() or (
            side.candidates.has_tokens_under_way() and not engine.has_worker_in_process()
        ):
            return
        if side.candidates.has_handed():
            side.hear(engine.call_workers(WorkerSide.take_report))
            side.store_proven()
        if stores := side.jobs.take_stores():
            side.hear(engine.call_workers(WorkerSide.store, stores))

    def _store_if_at_rest(self) -> None:
        side, engine = self._side, self._engine
        if side.is_storing() and engine.has_stopped_stepping():
            self._prove()
            if stores := side.jobs.take_stores():
                side.hear(engine.call_workers(WorkerSide.store, stores))

    def _prove(self) -> None:
        if (side := self._side).candidates:
            self._end_checks(side.check(between_steps=True) if side.candidates.needs_check() else None)

    def _end_checks(self, last: Check | None) -> None:
        self._side.hear(self._engine.call_workers(WorkerSide.end_checks, last))
        self._side.store_proven()

    def _reset(
        self, reset: Callable[..., bool], reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """vLLM refuses a reset while any block is in use, so the jobs are ended first."""
        side, engine = self._side, self._engine
        reset = partial(reset, reset_running_requests, reset_connector)
        if not reset_running_requests and engine.has_requests_under_way():
            # It would refuse without Telpher too.
            return reset()
        self._prove()
        self._drain()
        side.suspects_change = True
        self._read_weights()
        if succeeded := engine.reset_drained(reset):
            side.provenance.clear()
        return succeeded

    def _drain(self) -> None:
        side = self._side
        side.candidates.drop_all()
        report = self._engine.call_workers(WorkerSide.drain, side.jobs.take_stores(), Orders(*side.jobs.voided()))
        side.fail_unproven_loads()
        side.hear(report)
        side.jobs.unpin_all()

    def _call_workers(self, call: Callable[..., object], *arguments: object, **named: object) -> object:
        """Is the way of apply_model too. After a call that fails the workers may not answer, so a step has to check."""
        if arguments == (READINESS_PROBE,):
            return call(*arguments, **named)
        if not self._side.suspects_change:
            if self._side.candidates.needs_check():
                self._prove()
            self._engine.call_own_workers(WorkerSide.take_snapshot)
        self._side.suspects_change = True
        if shares_experts(self._engine.scheduler.vllm_config):
            self._engine.call_own_workers(WorkerSide.suspect_change)
        results = call(*arguments, **named)
        self._read_weights()
        return results

    def _call_own_worker(self, call: Callable[..., object], *arguments: object, **named: object) -> object:
        """The caller may do this on one rank alone, where waiting for the other schedulers would hang."""
        self._engine.call_own_workers(WorkerSide.take_snapshot)
        self._engine.call_own_workers(WorkerSide.suspect_change)
        return call(*arguments, **named)

    def _pause_or_resume(self, set_state: Callable[[object], None], state: object) -> None:
        self._side.suspects_change |= self._engine.is_paused()
        set_state(state)
        self._read_weights()

    def _read_weights(self) -> None:
        """Does now what would hold up the next step. A pause may bring many calls, so there it waits for the end."""
        if self._side.suspects_change and not self._engine.is_paused():
            self._prove()
            self._side.hear(self._engine.call_workers(WorkerSide.read_weights))
            self._side.suspects_change = False

    def _reset_media(self, reset: Callable[[], None]) -> None:
        self._side.keys.renew_media()
        reset()
