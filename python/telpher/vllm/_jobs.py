"""The scheduler's record of the jobs that workers are running, and of what each one keeps alive."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from .. import Match
from ._finder import Hit
from ._messages import Load, Report, Store
from ._progress import Source

# While a store is this late, no other starts, so that a stuck server cannot take vLLM's blocks away.
_LATE_SECONDS = 2


@dataclass
class Running:
    sources: list[Source]
    ranks_left: int
    began: float = field(default_factory=time.monotonic)
    failed: bool = False
    # Its keys are from before a reset.
    outdated: bool = False
    # A load has these.
    request_id: str = ""
    hit: Hit | None = None
    holds: list[Match] = field(default_factory=list)
    # A store has these.
    pinned: list[KVCacheBlock] = field(default_factory=list)


class Jobs:
    """vLLM keeps a load's blocks until it is reported. A store's are pinned here, whatever befalls its request."""

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._numbers = itertools.count()
        self._loads: dict[int, Running] = {}
        self._stores: dict[int, Running] = {}

    def start_load(self, request_id: str, hit: Hit, sources: list[Source], holds: list[Match]) -> Load:
        job = next(self._numbers)
        self._loads[job] = Running(sources, self._ranks, request_id=request_id, hit=hit, holds=holds)
        return Load(job, request_id, [source.chunk for source in sources])

    def start_store(self, sources: list[Source]) -> Store:
        job = next(self._numbers)
        pinned = [self._pool.blocks[block] for source in sources for block in source.chunk.blocks]
        self._pool.touch(pinned)
        self._stores[job] = Running(sources, self._ranks, pinned=pinned)
        return Store(job, [source.chunk for source in sources])

    def settle(self, report: Report) -> Iterator[Running]:
        """Yields the jobs that every rank has now ended."""
        for job, ranks in sorted(report.ended.items()):
            table = self._loads if job in self._loads else self._stores
            running = table[job]
            running.ranks_left -= ranks
            running.failed |= job in report.failed
            if running.ranks_left == 0:
                del table[job]
                for hold in running.holds:
                    hold.release()
                # vLLM reuses first what is freed first, and a prefix is worth more than its end.
                self._pool.free_blocks(reversed(running.pinned))
                yield running

    def outdate(self) -> None:
        for running in (*self._loads.values(), *self._stores.values()):
            running.outdated = True

    def is_storing(self) -> bool:
        return bool(self._stores)

    def is_late(self) -> bool:
        oldest = next(iter(self._stores.values()), None)
        return oldest is not None and time.monotonic() - oldest.began > _LATE_SECONDS

    def will_free_blocks(self) -> bool:
        """Says whether waiting a moment does as well as preempting a request."""
        pinned = (block for store in self._stores.values() for block in store.pinned)
        return not self.is_late() and any(block.ref_cnt == 1 for block in pinned)
