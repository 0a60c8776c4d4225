"""Hears what a request asks of the cache when it arrives, and says what it has got when it ends."""

from typing import Any

from vllm.v1.request import Request

from ..connector.hints import NO_HINTS, REPORT
from ..connector.metrics import MISSED
from ..connector.misses import final_outcome, log_outcome
from ..connector.progress import Progress
from ..connector.settings import Settings
from ..connector.steering import Steering
from ._limits import hints_of
from ._metrics import Ledger


class Requests:
    def __init__(self, settings: Settings, steering: Steering, counts: Ledger, is_alone: bool) -> None:
        """Beside other connectors it adds nothing to an answer, since only one may."""
        self._settings = settings
        self._steering = steering
        self._counts = counts
        self._is_alone = is_alone

    def arrive(self, request: Request) -> None:
        if (hints := hints_of(request, self._settings)) is not NO_HINTS:
            self._steering.arrive(request, request.request_id, hints)

    def finish(self, request: Request, progress: Progress | None) -> dict[str, Any] | None:
        """Returns what is to be added to the answer's kv_transfer_params."""
        if not (progress.was_admitted if progress else request.num_output_tokens):
            return None
        if progress:
            self._steering.finish(progress, request.request_id, -request.priority)
        hints, outcome = progress.hints if progress else hints_of(request, self._settings), final_outcome(progress)
        if outcome.miss:
            self._counts.add(**{MISSED + outcome.miss: 1})
        log_outcome(request.request_id, request.num_prompt_tokens, outcome, hints, self._settings.log_misses)
        if not (self._is_alone and (hints.explain or hints.refusals)):
            return None
        return {REPORT: {"loaded_tokens": outcome.loaded, "miss": outcome.miss or None, "refused": hints.refusals}}
