"""Cuts and finds short chunks: a chunk's first tokens, under a key that covers how many they are."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .. import NO_KEY, DescribedGroup, Identity, Tier, next_key
from .finder import Finder
from .geometry import Geometry
from .keys import Chain


class Piece(NamedTuple):
    """What one group keeps of a chunk. A short window may need two for a short chunk."""

    group: int
    key: bytes
    parent: bytes
    # In the request's block table.
    positions: range
    # 0 for a whole chunk.
    rows: int


class Short(NamedTuple):
    """A short chunk that this host has, whose last token is the request's end-th."""

    end: int
    tier: Tier
    rate: float


class Shorts:
    def __init__(
        self, identity: Identity, geometry: Geometry, finder: Finder, first_needed: Sequence[Callable[[int], int]]
    ) -> None:
        self._geometry = geometry
        self._finder = finder
        self._first_needed = first_needed
        self._block_rows = [
            group.chunk_rows // shape.kept_blocks if isinstance(group, DescribedGroup) else 1
            for group, shape in zip(identity.groups, geometry.groups, strict=True)
        ]
        self._full = [group for group, shape in enumerate(geometry.groups) if shape.is_full]
        # A recurrent state is kept only where a chunk ends.
        self.are_possible = not any(shape.is_state for shape in geometry.groups)

    def pieces(self, chain: Chain, end: int) -> list[Piece]:
        """Returns those of the short chunk that ends after so many tokens, or none if a whole chunk does."""
        number, rest = divmod(end, self._geometry.chunk_tokens)
        groups = range(len(self._geometry.groups)) if rest else ()
        return [piece for group in groups for piece in self._group_pieces(chain, group, number, end)]

    def _group_pieces(self, chain: Chain, group: int, number: int, end: int) -> Iterator[Piece]:
        shape, key = self._geometry.groups[group], chain.last_key(end)
        size, own_first, stop = shape.block_tokens, number * shape.chunk_blocks, -(-end // shape.block_tokens)
        parent = chain.keys[number - 1] if number and shape.is_full else NO_KEY
        for first in range(max(own_first, self.first_read(group, end) // size), stop, shape.kept_blocks):
            positions = range(first, min(first + shape.kept_blocks, stop))
            tokens = min(end, positions.stop * size) - first * size
            own_key = key if first == own_first else next_key(key, struct.pack("<q", first * size))
            yield Piece(group, own_key, parent, positions, -(-tokens * self._block_rows[group] // size))

    def first_read(self, group: int, end: int) -> int:
        """Returns the first token that a prompt of so many needs, which computes its last one again."""
        return max(0, self._first_needed[group](end - 1))

    def open_blocks(self, end: int) -> list[tuple[int, int]]:
        """Returns each group, with a position in its table, whose block so many tokens fill only in part."""
        shapes = enumerate(self._geometry.groups)
        return [(group, end // shape.block_tokens) for group, shape in shapes if end % shape.block_tokens]

    def moves_whole_blocks(self, group: int) -> bool:
        """Says whether a store of an open block takes its unwritten bytes along."""
        return self._block_rows[group] != self._geometry.groups[group].block_tokens

    def can_serve(self, stored: int, end: int) -> bool:
        """Says whether the chunks of so many stored tokens have all that a hit needs which ends there or earlier."""
        size = self._geometry.chunk_tokens
        if len(self._full) == len(self._geometry.groups) or end == stored:
            return self.are_possible or not stored % size
        return (self.are_possible and end == stored - 1) and all(
            first_needed(end) // shape.block_tokens >= shape.kept(first_needed(end) // size).start
            for shape, first_needed in zip(self._geometry.groups, self._first_needed, strict=True)
            if not stored % size
        )

    def find(self, chain: Chain, ends: Sequence[int]) -> list[Short]:
        """Returns those that this host has. With full attention alone, that takes one lookup."""
        if not self.are_possible:
            return []
        if self._full:
            keys, groups = chain.short_keys(ends), self._full
        else:
            keys, groups = [self.pieces(chain, end)[0].key for end in ends], [0]
        if (match := self._finder.find_each(keys, chain.tenant, groups)) is None:
            return []
        found = [Short(end, tier, match.rate(tier)) for end, tier in zip(ends, match.tiers, strict=True) if tier]
        return [short for short in found if self._has_windows(chain, short.end)]

    def _has_windows(self, chain: Chain, end: int) -> bool:
        pieces = (piece for piece in self.pieces(chain, end) if piece.group not in self._full)
        return all(self._finder.present([piece.key], chain.tenant, piece.group) for piece in pieces)
