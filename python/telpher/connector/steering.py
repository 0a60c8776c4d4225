"""Tells the cache what requests ask of it, and what the engine knows about them: sessions, priorities and its queue."""

import statistics
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from .. import Priority
from .errands import Errands, Pin
from .hints import KEEP_SECONDS, Hints
from .keys import Chain
from .progress import Progress, Source

_MOST_SESSION_KEYS, _MOST_KEYS_OF_ONE = 1 << 18, 1 << 14
# A priority is high or low beside those of so many earlier requests.
_COMPARED_REQUESTS = 100
# Every so many steps, the head of the queue is looked at. So many of its requests get keys each time.
_SWEEP_STEPS, _WATCHED_REQUESTS, _NEW_CHAINS = 16, 32, 8
# A hint for a request that waits is never taken back, since that would take a session's with it.
_WAITING_SECONDS, _REFRESH_SECONDS = 20, 5


class Sessions:
    """Remembers the chunks that each session has added to the cache. The oldest of both are forgotten."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, OrderedDict[bytes, None]] = OrderedDict()
        self._size = 0

    def add(self, tenant: bytes, name: str, keys: Sequence[bytes]) -> None:
        # A client chooses the name, and so its length.
        own = self._keys.pop(session := hash((tenant, name)), OrderedDict())
        self._size -= len(own)
        own.update(dict.fromkeys(keys))
        while len(own) > _MOST_KEYS_OF_ONE:
            own.popitem(last=False)
        if own:
            self._keys[session] = own
            self._size += len(own)
        while self._size > _MOST_SESSION_KEYS:
            self._size -= len(self._keys.popitem(last=False)[1])

    def take(self, tenant: bytes, name: str) -> list[bytes]:
        keys = list(self._keys.pop(hash((tenant, name)), ()))
        self._size -= len(keys)
        return keys


class Steering:
    def __init__(self, errands: Errands | None, start_chain: Callable[[Any], Chain | None]) -> None:
        """Of an engine's schedulers only one has errands. All start the same chains, which may make them speak."""
        self._errands = errands
        self._start_chain = start_chain
        self._sessions = Sessions()
        self._ranks: deque[tuple[bytes, int]] = deque(maxlen=_COMPARED_REQUESTS)
        self._steps = 0
        # The head of the queue at the last sweep. Those that had been there before have their chains.
        self._queued: set[Any] = set()
        self._chains: dict[Any, Chain | None] = {}
        self._advised_at: dict[Any, float] = {}

    def arrive(self, request: Any, request_id: str, hints: Hints) -> None:
        chain = self._start_chain(request) if hints.prefetch or hints.endings else None
        if (errands := self._errands) is None:
            return
        for refusal in hints.refusals:
            errands.refuse(request_id, refusal)
        if chain is None:
            return
        for name, priority in hints.endings.items():
            errands.advise(self._sessions.take(chain.tenant, name), chain.tenant, priority)
        if hints.prefetch:
            chain.extend()
            errands.prefetch(request_id, chain.keys, chain.tenant)

    def end_step(self, queue: Callable[[], Iterable[Any]]) -> None:
        """Goes by steps, since the schedulers' clocks differ."""
        self._steps += 1
        if not self._steps % _SWEEP_STEPS:
            self._sweep(list(islice(queue(), _WATCHED_REQUESTS)))

    def _sweep(self, head: list[Any]) -> None:
        new = [request for request in head if request in self._queued and request not in self._chains][:_NEW_CHAINS]
        chains = self._chains | {request: self._start_chain(request) for request in new}
        self._queued, self._chains = set(head), {request: chains[request] for request in head if request in chains}
        now, earlier, self._advised_at = monotonic(), self._advised_at, {}
        # The cache gives the oldest hints up first.
        for request, chain in reversed(self._chains.items()):
            if request in earlier and now - earlier[request] < _REFRESH_SECONDS:
                self._advised_at[request] = earlier[request]
            elif chain and self._errands:
                chain.extend()
                self._errands.advise(tuple(chain.keys), chain.tenant, Priority.WAITING, _WAITING_SECONDS)
                self._advised_at[request] = now

    def finish(self, progress: Progress, request_id: str, rank: int) -> None:
        """Takes a request that has run, and whose last stores are known. A higher rank is a higher priority."""
        if self._errands is None:
            return
        self._ranks.append((progress.chain.tenant, rank))
        if (seconds := progress.hints.keep_seconds) is None:
            seconds = self._seconds_for(progress.chain.tenant, rank)
        if seconds is not None:
            self._keep(self._errands, progress, seconds)
        if progress.hints.pin_seconds:
            self._pin(self._errands, progress, request_id)
        for errand in progress.errands:
            errand()

    def _seconds_for(self, tenant: bytes, rank: int) -> float | None:
        """Only its own tenant's priorities make one low, or a flood of urgent requests would put all others' first."""
        if rank > statistics.median_low(other for _, other in self._ranks):
            return KEEP_SECONDS
        return 0 if rank < statistics.median_low(other for whose, other in self._ranks if whose == tenant) else None

    def _keep(self, errands: Errands, progress: Progress, seconds: float) -> None:
        chain = progress.chain
        keys = [*chain.keys, *map(chain.last_key, sorted(progress.short_ends)[-1:])]
        # What it has found in a cache may be shared with others.
        own = keys[progress.outcome.cached // progress.geometry.chunk_tokens :]
        for name in progress.hints.sessions:
            if seconds:
                self._sessions.add(chain.tenant, name, own)
            else:
                own = [*self._sessions.take(chain.tenant, name), *own]
        chosen, priority = (keys, Priority.HIGH) if seconds else (list(dict.fromkeys(own)), Priority.LOW)
        progress.errands.append(partial(errands.advise, chosen, chain.tenant, priority, seconds))

    def _pin(self, errands: Errands, progress: Progress, request_id: str) -> None:
        size = progress.geometry.chunk_tokens
        whole = min(progress.prompt_end // size, len(progress.chain.keys))
        # Pins of chunks that never come would fill the server's table, and count for nothing against a quota.
        found = progress.found.leading_chunks() if progress.found else 0
        stored = max(found, progress.next_chunk, progress.loaded.stop // size)
        if chunks := progress.chunks_until(min(whole, stored) * size):
            pin = Pin(request_id, progress.chain.tenant, chunks, progress.hints.pin_seconds)
            progress.errands.append(partial(errands.pin, pin))
        else:
            refusal = "a pin needs a stored prompt" if whole else f"a pin needs a prompt of {size} tokens or more"
            progress.hints.refusals.append(refusal)
            errands.refuse(request_id, refusal)

    def close(self) -> None:
        if self._errands:
            self._errands.close()


def follow_up(stored: Sequence[Source]) -> None:
    """A hint reaches only chunks that are there, and only then can the server say whether a pin fits."""
    for progress in {source.progress for source in stored}:
        for errand in progress.errands:
            errand()
