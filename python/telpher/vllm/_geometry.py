"""Says which blocks of each KV cache group make up a chunk."""

import math
from dataclasses import dataclass
from functools import partial

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

_DEFAULT_CHUNK_TOKENS = 256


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
    def of(cls, cache: KVCacheConfig, chunk_tokens: int | None, context_ranks: int = 1) -> "Geometry":
        """Under decode context parallelism, a block's tokens are spread over the pages of so many ranks."""
        groups = cache.kv_cache_groups
        sizes = [group.block_size * (context_ranks if group.dcp_sharded else 1) for group in groups]
        aligned = math.lcm(*sizes)
        # A pipeline stage has every group, but may have none of its layers.
        if any(group.manager_cls is MambaManager for group in groups):
            # vLLM keeps a state at few block boundaries, and a longer chunk would seldom end on one.
            chunk_tokens = aligned
        elif chunk_tokens is None:
            chunk_tokens = math.ceil(_DEFAULT_CHUNK_TOKENS / aligned) * aligned
        elif chunk_tokens % aligned:
            raise ValueError(f"Telpher's chunks of {chunk_tokens} tokens are no multiple of vLLM's blocks of {aligned}")
        return cls(chunk_tokens, aligned, tuple(map(partial(_shape, chunk_tokens), groups, sizes)))

    def longest_hit(self, tokens: int) -> int:
        """Returns the most that a hit can cover of so many tokens. Only full attention can stop inside a chunk."""
        step = self.aligned_tokens if all(group.is_full for group in self.groups) else self.chunk_tokens
        return tokens // step * step


def _shape(chunk_tokens: int, group: KVCacheGroup, block_tokens: int) -> GroupShape:
    chunk_blocks = chunk_tokens // block_tokens
    is_state = group.manager_cls is MambaManager
    reach = 1 if is_state else group.sliding_window_reach or chunk_tokens
    kept_blocks = min(chunk_blocks, math.ceil(reach / block_tokens))
    return GroupShape(block_tokens, chunk_blocks, kept_blocks, group.manager_cls is FullAttentionManager, is_state)
