"""Picks the hit that a request is offered: whole chunks, a short one after them, or what a prefill engine promises."""

from dataclasses import replace
from typing import NamedTuple

from .finder import Finder, Found, Hit
from .geometry import Geometry
from .progress import Progress
from .shorts import Shorts


class Offer(NamedTuple):
    hit: Hit
    # The whole chunks that there are, and what the hit is made of.
    found: Found
    offered: Found
    # Where the short chunks end that need not be stored again.
    short_ends: set[int]


class Offers:
    def __init__(self, finder: Finder, shorts: Shorts, geometry: Geometry) -> None:
        self._finder = finder
        self._shorts = shorts
        self._geometry = geometry

    def best(self, progress: Progress, whole: Found, start: int, most: int, speed: float | None) -> Offer:
        """Ends at most at the most-th token."""
        size, barred = self._geometry.chunk_tokens, progress.limits.barred_tiers
        allowed = whole.without(barred)
        hit = self._finder.choose(allowed, start, self._geometry.longest_hit(most), speed)
        number = max(self._whole_chunks(whole), hit.available // size)
        shorts = self._shorts.find(progress.chain, self._short_ends(progress, number))
        short_ends = {short.end for short in shorts}
        choices = [(short.end, allowed.with_chunk(number, short.tier, short.rate).without(barred)) for short in shorts]
        if progress.is_decode and number * size == progress.prompt_end:
            choices.append((progress.prompt_end, allowed))
        for stored, found in reversed(choices):
            end = min(stored, most)
            end -= 0 if progress.is_decode else end % self._geometry.aligned_tokens
            if end > hit.available and self._shorts.can_serve(stored, end):
                longer = self._finder.choose(found, start, end, speed)
                if longer.end == end:
                    return Offer(replace(longer, stored=stored), whole, found, short_ends)
                hit = replace(hit, available=max(hit.available, longer.available))
        return Offer(hit, whole, allowed, short_ends)

    def _whole_chunks(self, found: Found) -> int:
        """Returns how many leading chunks full attention has. Without it, any chunk may be the next."""
        groups = [tiers for tiers, shape in zip(found.tiers, self._geometry.groups, strict=True) if shape.is_full]
        return next((number for number, tier in enumerate(groups[0]) if not tier), len(groups[0])) if groups else 0

    def _short_ends(self, progress: Progress, number: int) -> list[int]:
        """An earlier turn ends with a block, and a prefill engine's request with the prompt."""
        size, step = self._geometry.chunk_tokens, self._geometry.aligned_tokens
        first, last = number * size + 1, min((number + 1) * size - 1, progress.chain.known_tokens())
        ends = set(range(first - 1 + step, last + 1, step))
        if first <= progress.prompt_end <= last:
            ends.add(progress.prompt_end)
        return sorted(ends)

    def promised(self, progress: Progress, whole: Found, stored: int, start: int, end: int) -> Offer:
        """Takes a prefill engine's word for so many tokens, however slow their tier: this engine is not to prefill."""
        found, number = whole, stored // self._geometry.chunk_tokens
        for short in self._shorts.find(progress.chain, [stored] if stored % self._geometry.chunk_tokens else []):
            found = found.with_chunk(number, short.tier, short.rate)
        is_here = self._finder.choose(found, start, end, None).end == end
        hit = Hit(start, end, end, stored, is_promised=True, is_awaited=not is_here)
        return Offer(hit, whole, found, {stored, stored - stored % self._geometry.aligned_tokens})
