"""Recomputes a request whose load has failed under its step. SGLang would abort it."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.common import release_kv_cache


def may_retry(request: Any) -> bool:
    """SGLang passes over a retracted request's output, but not over its share of the prompts' log-probabilities."""
    scores_prompt = 0 <= request.logprob_start_len < len(request.full_untruncated_fill_ids)
    return not scores_prompt and request.beam_group is None and request.token_indices_to_pool is None


class Retries:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._unreleased: list[Any] = []
        # Those whose step's output SGLang has yet to pass over, which with overlap comes after the next is scheduled.
        self._void: set[Any] = set()

    def void(self, request: Any) -> None:
        """Is for when its step has just been launched."""
        request.is_retracted = True
        request.cached_tokens = request.cached_tokens_device = 0
        request.cached_tokens_host = request.cached_tokens_storage = 0
        self._unreleased.append(request)
        self._void.add(request)

    def is_void(self, request: Any) -> bool:
        return request in self._void

    def requeue(self) -> None:
        """Is for before SGLang goes on from the last step. A pause or an abort may have come first."""
        scheduler, requests = self._scheduler, [request for request in self._unreleased if request.kv.holds_kv]
        self._unreleased = []
        if not requests:
            return
        scheduler.last_batch.filter_batch(reqs_to_exclude=requests)
        if scheduler.chunked_req in requests:
            scheduler.chunked_req = None
        for request in requests:
            release_kv_cache(request, scheduler.tree_cache, checkpoint=False)
            request.reset_for_retract()
        # They have had their turn, and the queue's limit is for new requests.
        scheduler.waiting_queue[:0] = requests
        scheduler.running_batch.batch_is_full = False

    def hide(self, stream: Callable[..., None], streamer: Any, reqs: Sequence[Any], *rest: Any, **named: Any) -> None:
        stream(streamer, [one for one in reqs if one not in self._void] if self._void else reqs, *rest, **named)

    def end_step(self, requests: Sequence[Any]) -> None:
        if self._void:
            self._void.difference_update(requests)
