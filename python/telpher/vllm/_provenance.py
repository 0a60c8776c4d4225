"""Follows the KV in vLLM's own cache that may not be of this identity, and all that is computed from it."""

import math
from collections.abc import Iterable, Sequence
from weakref import WeakSet

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from ..connector.geometry import Geometry
from ._internals import detached_states

# The requests whose latest hit came from a Telpher connector. Every one in an engine vouches for the same weights.
LOADED_BY_TELPHER: WeakSet[Request] = WeakSet()


class Provenance:
    """A block is in doubt until vLLM gives it to another request to fill. A request is, if it has read such a block."""

    def __init__(self, manager: KVCacheManager, geometry: Geometry) -> None:
        self._manager = manager
        self._block_tokens = [group.block_tokens for group in geometry.groups]
        self._blocks: set[int] = set()
        self._requests: set[str] = set()
        # The blocks outside its tables that each request has filled.
        self._detached: dict[str, list[int]] = {}
        self._offered: dict[str, int] = {}
        self._admitted: list[tuple[Request, int]] = []

    def doubts(self, request_id: str) -> bool:
        return request_id in self._requests

    def offer(self, request: Request, local_tokens: int) -> None:
        LOADED_BY_TELPHER.discard(request)
        self._offered[request.request_id] = local_tokens

    def admit(self, request: Request, loads: bool) -> None:
        if loads:
            LOADED_BY_TELPHER.add(request)
        if (local_tokens := self._offered.pop(request.request_id, None)) is not None:
            self._admitted.append((request, local_tokens))

    def follow(self, step: SchedulerOutput) -> None:
        for source, target in step.kv_cache_block_copies or ():
            self._mark([target], source in self._blocks)
        for request, local_tokens in self._admitted:
            loads_in_step = step.has_sync_kv_loads and request.num_computed_tokens > local_tokens
            if loads_in_step or request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._mark_from(request.request_id, local_tokens, request not in LOADED_BY_TELPHER)
        self._admitted.clear()
        if self._blocks or self._requests:
            self._follow_tables(step)
        for request_id, block in detached_states(step):
            self._detached.setdefault(request_id, []).append(block)
            self._mark([block], self.doubts(request_id))

    def _follow_tables(self, step: SchedulerOutput) -> None:
        running = step.scheduled_cached_reqs
        for request_id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            for table in tables or ():
                self._mark(table, self.doubts(request_id))
        for new in step.scheduled_new_reqs:
            self._begin(new.req_id, new.block_ids, new.num_computed_tokens)

    def _begin(self, request_id: str, tables: Sequence[Sequence[int]], start: int) -> None:
        counts = [math.ceil(start / size) for size in self._block_tokens]
        doubt = any(not self._blocks.isdisjoint(table[:count]) for table, count in zip(tables, counts, strict=True))
        (self._requests.add if doubt else self._requests.discard)(request_id)
        for table, count in zip(tables, counts, strict=True):
            self._mark(table[count:], doubt)

    def _mark_from(self, request_id: str, start: int, doubt: bool) -> None:
        if doubt or self._blocks:
            for table, size in zip(self._manager.get_block_ids(request_id), self._block_tokens, strict=True):
                self._mark(table[start // size :], doubt)

    def _mark(self, blocks: Iterable[int], doubt: bool) -> None:
        (self._blocks.update if doubt else self._blocks.difference_update)(blocks)
        self._blocks.discard(self._manager.block_pool.null_block.block_id)

    def doubt_from(self, request_id: str, start: int) -> None:
        self._requests.add(request_id)
        self._mark_from(request_id, start, doubt=True)
        self._mark(self._detached.get(request_id, ()), doubt=True)

    def doubt_all(self, request_ids: Iterable[str]) -> None:
        self._requests.update(request_ids)
        self._mark(range(self._manager.block_pool.num_gpu_blocks), doubt=True)

    def clear(self) -> None:
        """Is for when vLLM has emptied its cache."""
        self._blocks.clear()
        self._requests.clear()

    def forget(self, request_id: str) -> None:
        self._requests.discard(request_id)
        self._detached.pop(request_id, None)
        self._offered.pop(request_id, None)
