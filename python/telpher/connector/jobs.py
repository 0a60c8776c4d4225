"""The scheduler's record of the jobs that workers are running, and of what each one keeps alive."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from .. import NO_TENANT, Chunk, Match
from .finder import Hit
from .progress import Source

# While a store is this late, no other starts, so that a stuck server cannot take the engine's blocks away.
LATE_SECONDS = 2
# A step gives a load up after this, and a second more for each gigabyte, since only a stuck server takes so long.
_PATIENCE_SECONDS = 2
# A load waits for missing chunks for the first of these and a second for so many tokens, but never beyond the last.
_LEAST_WAIT_SECONDS, _TOKENS_PER_WAIT_SECOND, _MOST_WAIT_SECONDS = 2, 8192, 10


class Pins(Protocol):
    """Keeps the blocks of some chunks from reuse, whatever befalls their requests."""

    def will_free_blocks(self) -> bool: ...

    def release(self) -> None: ...


@dataclass
class Load:
    job: int
    request_id: str
    # A load or a store without chunks is to be reported as failed.
    chunks: list[Chunk]
    # Only a load that a step may wait for has this: the seconds after which the step gives it up.
    patience: float | None = None
    # For so many seconds it waits for chunks that are not there yet.
    wait: float = 0
    is_old: bool = False
    tenant: bytes = NO_TENANT
    saved_seconds: float = 0


@dataclass
class Store:
    job: int
    chunks: list[Chunk]
    # Another engine waits for it, and the device has finished with its blocks, so it follows no step.
    overtakes: bool = False
    tenant: bytes = NO_TENANT
    ttl: float | None = None


@dataclass
class Running:
    number: int
    sources: list[Source]
    ranks_left: int
    began: float
    failed: bool = False
    # A load has these.
    request_id: str = ""
    hit: Hit | None = None
    holds: list[Match] = field(default_factory=list)
    patience: float | None = None


class Jobs:
    """The engine keeps a load's blocks until it is reported. A store's are pinned here."""

    def __init__(self, pin: Callable[[list[Source]], Pins], ranks: int, now: Callable[[], float]) -> None:
        self._pin = pin
        self._ranks = ranks
        self._now = now
        self._next_number = 0
        self._running: dict[int, Running] = {}
        self._pins: dict[int, Pins] = {}
        self._unsent_loads: list[Load] = []
        self._unsent_stores: list[Store] = []

    def __bool__(self) -> bool:
        return bool(self._running)

    def start_load(
        self, request_id: str, hit: Hit, sources: list[Source], holds: list[Match], patience: float | None
    ) -> Load:
        job, self._next_number = self._next_number, self._next_number + 1
        self._running[job] = Running(
            job, sources, self._ranks, self._now(), request_id=request_id, hit=hit, holds=holds, patience=patience
        )
        wait = wait_seconds(hit.end - hit.start) if hit.is_awaited else 0
        chunks = [source.chunk for source in sources]
        # The first release knew no tenants.
        tenant = sources[0].progress.chain.tenant if sources and not hit.is_old else NO_TENANT
        load = Load(job, request_id, chunks, patience, wait, hit.is_old, tenant, hit.saved_seconds)
        self._unsent_loads.append(load)
        return load

    def start_store(self, sources: list[Source], overtakes: bool) -> None:
        """Starts a job for each tenant and time to live."""
        by_terms: dict[tuple[bytes, float | None], list[Source]] = {}
        for source in sources:
            by_terms.setdefault((source.progress.chain.tenant, source.progress.hints.ttl_seconds), []).append(source)
        for terms, own in by_terms.items():
            self._start_store(own, overtakes, *terms)

    def _start_store(self, sources: list[Source], overtakes: bool, tenant: bytes, ttl: float | None) -> None:
        job, self._next_number = self._next_number, self._next_number + 1
        self._running[job], self._pins[job] = Running(job, sources, self._ranks, self._now()), self._pin(sources)
        self._unsent_stores.append(Store(job, [source.chunk for source in sources], overtakes, tenant, ttl))

    def take_loads(self) -> list[Load]:
        loads, self._unsent_loads = self._unsent_loads, []
        return loads

    def take_stores(self) -> list[Store]:
        stores, self._unsent_stores = self._unsent_stores, []
        return stores

    def has_urgent_stores(self) -> bool:
        return any(store.overtakes for store in self._unsent_stores)

    def voided(self) -> tuple[list[Load], list[Store]]:
        """Names every job that has not ended, without its chunks."""
        loads = [
            Load(job, running.request_id, [], running.patience) for job, running in self._running.items() if running.hit
        ]
        return loads, [Store(job, []) for job, running in self._running.items() if not running.hit]

    def count_awaited(self) -> int:
        return sum(running.hit.is_awaited for running in self._running.values() if running.hit)

    def oldest(self) -> int:
        return next(iter(self._running), self._next_number)

    def settle(self, ended: Mapping[int, int], failed: Container[int]) -> Iterator[Running]:
        """Takes how many more ranks have ended each job, and yields the jobs that every rank has now ended."""
        for job, ranks in sorted(ended.items()):
            running = self._running[job]
            running.ranks_left -= ranks
            running.failed |= job in failed
            if running.ranks_left == 0:
                del self._running[job]
                for hold in running.holds:
                    hold.release()
                if pins := self._pins.pop(job, None):
                    pins.release()
                yield running

    def unpin_all(self) -> None:
        """Is for when the workers have drained, though some of their reports are still on the way."""
        while self._pins:
            self._pins.popitem()[1].release()

    def is_storing(self) -> bool:
        return bool(self._pins)

    def is_late(self) -> bool:
        oldest = next(iter(self._pins), None)
        return oldest is not None and self._now() - self._running[oldest].began > LATE_SECONDS

    def pins(self) -> Iterator[Pins]:
        return iter(self._pins.values())


def patience_seconds(load_bytes: int) -> float:
    return _PATIENCE_SECONDS + load_bytes / 1e9


def wait_seconds(tokens: int) -> float:
    return min(_LEAST_WAIT_SECONDS + tokens / _TOKENS_PER_WAIT_SECOND, _MOST_WAIT_SECONDS)
