"""Looks a request's chunks up, and picks the hit that saves the most time."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from .. import Chunk, DescribedGroup, Error, Identity, Match, Miss, Priority, Tier
from .geometry import Geometry
from .log import logger
from .split import HostView

_HOLD_SECONDS = 120
# A lookup holds up every request, so after one that has waited in vain the server is left alone for a while.
_SLOW_SECONDS = 0.9
_REST_SECONDS = 10


@dataclass
class Found:
    """Where each group has each chunk, and how many bytes a second the tiers serve, or 0 if that is unknown."""

    tiers: list[list[Tier]]
    rates: dict[Tier, float]
    # Why the first chunk is missing that is.
    miss: Miss = Miss.NONE

    def tier(self, group: int, chunk: int) -> Tier:
        return self.tiers[group][chunk] if chunk < len(self.tiers[group]) else Tier.NONE

    def leading_chunks(self) -> int:
        """Returns the longest run from the first chunk that any group has."""
        return max([*own, Tier.NONE].index(Tier.NONE) for own in self.tiers)

    def without(self, barred: Collection[Tier]) -> "Found":
        if not barred:
            return self
        return replace(self, tiers=[[Tier.NONE if tier in barred else tier for tier in own] for own in self.tiers])

    def with_chunk(self, chunk: int, tier: Tier, rate: float) -> "Found":
        """Ends every group with a short chunk of that number."""
        tiers = [[*(own + [Tier.NONE] * chunk)[:chunk], tier] for own in self.tiers]
        return Found(tiers, {tier: rate} | self.rates, self.miss)

    def add_other_hosts(self, earlier: "Found") -> None:
        for group, tiers in enumerate(self.tiers):
            for chunk, here in enumerate(tiers):
                if here == Tier.NONE and (there := earlier.tier(group, chunk)) > Tier.DISK:
                    tiers[chunk], self.rates[there] = there, earlier.rates[there]


@dataclass(frozen=True)
class Hit:
    """The tokens from start to end are worth loading. Those from there to available would be slower loaded."""

    start: int
    end: int
    available: int
    # Where its last chunk ends, if that may be a short one.
    stored: int = 0
    # A prefill engine has promised it, and this host may not have all of it yet.
    is_promised: bool = False
    is_awaited: bool = False
    # Its chunks have the first release's identity and keys.
    is_old: bool = False
    # How much sooner than a recompute it should end, or 0 if the engine's speed is unknown.
    saved_seconds: float = 0


def groups_by_keys(chunks: Sequence[Chunk]) -> dict[tuple[bytes, ...], list[int]]:
    """Lets one call to the server deal with all groups that have the same chunks."""
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for group in sorted({chunk.group for chunk in chunks}):
        groups.setdefault(tuple(chunk.key for chunk in chunks if chunk.group == group), []).append(group)
    return groups


class Finder:
    def __init__(
        self, namespace: HostView, identity: Identity, geometry: Geometry, first_needed: Sequence[Callable[[int], int]]
    ) -> None:
        """first_needed gives, for each group and the end of a hit, the first token that attention still reads."""
        self._namespace = namespace
        self._geometry = geometry
        self._first_needed = first_needed
        self._resting_until = 0.0
        self._block_bytes = [
            len(group.layers) * group.heads * group.row_bytes * group.chunk_rows // shape.kept_blocks
            if isinstance(group, DescribedGroup)
            else sum(group.page_bytes) * (1 if group.replicated else identity.ranks)
            for group, shape in zip(identity.groups, geometry.groups, strict=True)
        ]

    def bytes_of(self, chunks: Sequence[Chunk]) -> int:
        return sum(len(chunk.blocks) * self._block_bytes[chunk.group] for chunk in chunks)

    def find(self, keys: Sequence[bytes], tenant: bytes, local: bool = False) -> Found:
        """Is a request's first lookup, which counts as a use of its chunks. It may be called from any thread."""
        return self._find(keys, tenant, each=False, peek=False, local=local)

    def find_again(self, keys: Sequence[bytes], tenant: bytes, earlier: Found | None) -> Found:
        """A request that waits is looked up at every step. Other hosts are not asked again."""
        remembered = earlier if earlier and any(tier > Tier.DISK for tier in earlier.rates) else None
        found = self._find(keys, tenant, each=remembered is not None, peek=True, local=True)
        if remembered:
            found.add_other_hosts(remembered)
        if earlier and found.miss and (remembered or earlier.miss is Miss.TIER_DOWN):
            found.miss = earlier.miss
        return found

    def _find(self, keys: Sequence[bytes], tenant: bytes, each: bool, peek: bool, local: bool) -> Found:
        found = Found([[] for _ in self._geometry.groups], {})
        for is_full in True, False:
            groups = [number for number, shape in enumerate(self._geometry.groups) if shape.is_full == is_full]
            if not (keys and groups):
                continue
            match = self._lookup(keys, tenant, groups, each=each or not is_full, peek=peek, local=local)
            found.miss = found.miss or (match.miss if match else Miss.SERVER_DOWN)
            if match:
                for group in groups:
                    found.tiers[group] = list(match.tiers)
                found.rates.update({tier: match.rate(tier) for tier in set(match.tiers) - {Tier.NONE}})
        return found

    def find_each(self, keys: Sequence[bytes], tenant: bytes, groups: list[int]) -> Match | None:
        """Is for guesses, which must not count as misses."""
        return self._lookup(keys, tenant, groups, each=True)

    def present(self, keys: Sequence[bytes], tenant: bytes, group: int) -> set[bytes]:
        match = self._lookup(keys, tenant, [group], each=True)
        return {key for key, tier in zip(keys, match.tiers, strict=True) if tier != Tier.NONE} if match else set()

    def hold(
        self, chunks: Sequence[Chunk], tenant: bytes, seconds: float = _HOLD_SECONDS, until_loaded: bool = False
    ) -> list[Match]:
        """Keeps this host's chunks from eviction. One that has gone already will fail its load."""
        holds = (
            self._lookup(keys, tenant, groups, each=True, hold=seconds, until_loaded=until_loaded)
            for keys, groups in groups_by_keys(chunks).items()
        )
        return [hold for hold in holds if hold is not None]

    def advise(self, keys: Sequence[bytes], tenant: bytes, priority: Priority, seconds: float) -> None:
        """Steers the eviction of those that are in RAM. It may be called from any thread."""
        shapes = list(enumerate(self._geometry.groups))
        full, others = [n for n, shape in shapes if shape.is_full], [[n] for n, shape in shapes if not shape.is_full]
        for groups in filter(None, [full, *others]):
            self._lookup(keys, tenant, groups, each=True, priority=priority, priority_for=seconds)

    def _lookup(
        self,
        keys: Sequence[bytes],
        tenant: bytes,
        groups: list[int],
        peek: bool = True,
        local: bool = True,
        **options: Any,
    ) -> Match | None:
        began = time.monotonic()
        if not keys or began < self._resting_until:
            return None
        try:
            match = self._namespace.lookup(keys, groups=groups, tenant=tenant, peek=peek, local=local, **options)
        except Error as error:
            logger.warning("Telpher's lookup failed, and counts as a miss: %s", error)
            match = None
        # A late answer is no sign of a slow server: another thread, or the collector, may have kept the interpreter.
        is_unanswered = match is None or match.miss is Miss.SERVER_DOWN
        if is_unanswered and time.monotonic() - began > _SLOW_SECONDS and began >= self._resting_until:
            logger.warning("Telpher's server is slow to answer: lookups miss for %d seconds", _REST_SECONDS)
            self._resting_until = time.monotonic() + _REST_SECONDS
        return match

    def first_token(self, group: int, start: int, end: int) -> int:
        """Returns where a group's share of a load begins."""
        return max(start, self._first_needed[group](end))

    def choose(self, found: Found, start: int, limit: int, tokens_per_second: float | None) -> Hit:
        """Picks where, between the start that the engine has and the limit, a load should end."""
        size = self._geometry.chunk_tokens
        chunks = min(math.ceil(limit / size), max(map(len, found.tiers)))
        totals = [self._running_totals(found, group, chunks) for group in range(len(found.tiers))]
        best, best_saving, available = start, 0.0, start
        for count in range(start // size + 1, chunks + 1):
            end, missing, seconds = min(count * size, limit), 0, 0.0
            for group, (missing_before, seconds_before) in enumerate(totals):
                first = self.first_token(group, start, end) // size
                missing += missing_before[count] - missing_before[first]
                seconds += seconds_before[count] - seconds_before[first]
            if not missing and end > start:
                available = end
                saving = end - start - seconds * (tokens_per_second or 0)
                if saving > best_saving:
                    best, best_saving = end, saving
        return Hit(start, best, available, saved_seconds=best_saving / (tokens_per_second or math.inf))

    def bytes_in_ram(self, found: Found, hit: Hit) -> int | None:
        """Returns the size of a hit's chunks, or None if one of them is not in RAM."""
        size, total = self._geometry.chunk_tokens, 0
        for group, shape in enumerate(self._geometry.groups):
            tiers = found.tiers[group][self.first_token(group, hit.start, hit.end) // size : math.ceil(hit.end / size)]
            if tiers.count(Tier.RAM) < len(tiers):
                return None
            total += len(tiers) * shape.kept_blocks * self._block_bytes[group]
        return total

    def _running_totals(self, found: Found, group: int, chunks: int) -> tuple[list[int], list[float]]:
        """Returns how many chunks are missing before each one, and how long those that are there take to load."""
        size = self._block_bytes[group] * self._geometry.groups[group].kept_blocks
        tiers = [found.tier(group, chunk) for chunk in range(chunks)]
        missing = (int(tier == Tier.NONE) for tier in tiers)
        seconds = (size / (found.rates.get(tier) or math.inf) for tier in tiers)
        return list(accumulate(missing, initial=0)), list(accumulate(seconds, initial=0.0))
