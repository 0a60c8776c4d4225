"""Acts on what vLLM's engine does without telling its connector: outputs, resets, and coming to rest."""

from collections.abc import Callable
from functools import partial

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from ._engine import Engine
from ._hooks import intercept
from ._scheduler import SchedulerSide
from ._worker import WorkerSide


class Follower:
    def __init__(self, engine: Engine, side: SchedulerSide) -> None:
        self._engine = engine
        self._side = side

    def start(self) -> None:
        scheduler = self._engine.scheduler
        intercept(scheduler, "update_from_output", self._take_output)
        intercept(scheduler, "reset_prefix_cache", self._reset)
        intercept(scheduler, "reset_encoder_cache", self._reset_media)
        # A stop string ends a request this way, after its step.
        intercept(self._engine.core, "abort_requests", self._abort)

    def _take_output(self, update: Callable[..., object], step: SchedulerOutput, output: ModelRunnerOutput) -> object:
        self._side.accept(step, output)
        outputs = update(step, output)
        self._side.store_proven()
        self._store_if_at_rest()
        return outputs

    def _abort(self, abort: Callable[[list[str]], None], request_ids: list[str]) -> None:
        abort(request_ids)
        self._store_if_at_rest()

    def _store_if_at_rest(self) -> None:
        side, engine = self._side, self._engine
        if side.is_storing() and engine.has_stopped_stepping():
            self._prove()
            if stores := side.jobs.take_stores():
                side.hear(engine.call_workers(WorkerSide.store, stores))

    def _prove(self) -> None:
        if self._side.candidates:
            self._side.hear(self._engine.call_workers(WorkerSide.end_checks))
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
        side.candidates.drop_all()
        side.hear(engine.call_workers(WorkerSide.drain, side.jobs.take_stores(), engine.is_paused()))
        side.jobs.unpin_all()
        if succeeded := engine.reset_drained(reset):
            side.provenance.clear()
        return succeeded

    def _reset_media(self, reset: Callable[[], None]) -> None:
        self._side.keys.renew_media()
        reset()
