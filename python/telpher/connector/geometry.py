"""Says which blocks of each KV cache group make up a chunk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

_DEFAULT_CHUNK_TOKENS = 256


class CacheGroup(NamedTuple):
    """Layers that share their blocks."""

    block_tokens: int
    is_full: bool = False
    is_state: bool = False
    # How many earlier tokens a sliding window reads.
    reach: int | None = None


@dataclass(frozen=True)
class GroupShape:
    block_tokens: int
    chunk_blocks: int
    # A hit ends where a chunk does, so a short window or a recurrent state needs only the chunk's last blocks.
    kept_blocks: int
    # Full attention needs every chunk before a hit's end. Other groups need only the latest.
    is_full: bool
    is_state: bool

    def kept(self, chunk: int) -> range:
        """Returns the positions, in a request's block table, of the blocks that are stored for a chunk."""
        end = (chunk + 1) * self.chunk_blocks
        return range(end - self.kept_blocks, end)


@dataclass(frozen=True)
class Geometry:
    chunk_tokens: int
    # The least number of tokens that fills whole blocks in every group.
    aligned_tokens: int
    groups: tuple[GroupShape, ...]

    @classmethod
    def of(cls, groups: Sequence[CacheGroup], chunk_tokens: int | None) -> "Geometry":
        aligned = math.lcm(*(group.block_tokens for group in groups))
        if any(group.is_state for group in groups):
            # An engine keeps a state at few block boundaries, and a longer chunk would seldom end on one.
            chunk_tokens = aligned
        elif chunk_tokens is None:
            chunk_tokens = math.ceil(_DEFAULT_CHUNK_TOKENS / aligned) * aligned
        elif chunk_tokens % aligned:
            raise ValueError(f"Telpher's chunks of {chunk_tokens} tokens are no multiple of the blocks of {aligned}")
        return cls(chunk_tokens, aligned, tuple(map(partial(_shape, chunk_tokens), groups)))

    def longest_hit(self, tokens: int) -> int:
        """Returns the most that a hit can cover of so many tokens. Only full attention can stop inside a chunk."""
        step = self.aligned_tokens if all(group.is_full for group in self.groups) else self.chunk_tokens
        return tokens // step * step


def _shape(chunk_tokens: int, group: CacheGroup) -> GroupShape:
    chunk_blocks = chunk_tokens // group.block_tokens
    reach = 1 if group.is_state else group.reach or chunk_tokens
    kept_blocks = min(chunk_blocks, math.ceil(reach / group.block_tokens))
    return GroupShape(group.block_tokens, chunk_blocks, kept_blocks, group.is_full, group.is_state)
