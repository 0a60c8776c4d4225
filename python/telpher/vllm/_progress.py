"""What the scheduler remembers of a request, and which of its blocks make up each chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash
from vllm.v1.request import Request

from .. import NO_KEY, Chunk, Tier
from ._finder import Finder, Found, Hit
from ._geometry import Geometry
from ._keys import KeyChain
from ._limits import Limits
from ._ways import Way

BlockTables = Sequence[Sequence[KVCacheBlock]]


class Source(NamedTuple):
    """A chunk, with its place in a request."""

    chunk: Chunk
    request: Request
    number: int
    root: bytes


@dataclass
class Progress:
    request: Request
    chain: KeyChain
    geometry: Geometry
    limits: Limits
    found: Found | None = None
    # The latest lookup's offer, until vLLM admits the request.
    hit: Hit | None = None
    way: Way = Way.BEFORE
    # When that load should end.
    arrival: float = 0
    loaded: range = range(0)
    # A second try at a load that failed could go on for ever.
    may_load: bool = True
    # The chunks before this one have been stored, or passed over.
    next_chunk: int = 0

    def to_load(self, hit: Hit, tables: BlockTables, finder: Finder) -> list[Source]:
        """Returns nothing if vLLM has not given every needed token a block."""
        sources = []
        for group, shape in enumerate(self.geometry.groups):
            first = finder.first_token(group, hit.start, hit.end) // shape.block_tokens
            end = hit.end // shape.block_tokens
            for number in range(first // shape.chunk_blocks, -(-end // shape.chunk_blocks)):
                kept = shape.kept(number)
                low, high = max(first, number * shape.chunk_blocks), min(end, kept.stop)
                blocks = tables[group][low:high]
                if low < kept.start or len(blocks) != high - low or any(block.is_null for block in blocks):
                    return []
                sources.append(self._source(group, number, blocks, low - kept.start))
        return sources

    def to_store(self, end_chunk: int, tables: BlockTables) -> Iterator[Source]:
        """Yields the attention groups' new chunks before end_chunk. A block that left its window is gone."""
        for number in range(self.next_chunk, end_chunk):
            for group, shape in enumerate(self.geometry.groups):
                if not shape.is_state and not self._is_cached(group, number):
                    blocks = [tables[group][position] for position in shape.kept(number)]
                    if not any(block.is_null for block in blocks):
                        yield self._source(group, number, blocks)

    def state_to_store(self, group: int, block: KVCacheBlock, tokens: int, pool: BlockPool) -> Source | None:
        """Takes the block that vLLM says has a recurrent group's state after so many tokens."""
        count, rest = divmod(tokens, self.geometry.chunk_tokens)
        if rest or not 0 < count <= len(self.chain.keys) or self._is_cached(group, count - 1):
            return None
        # Since it said so, it may have given the block away, or chosen to overwrite it. Both drop its hash.
        wanted = self.request.block_hashes[tokens // pool.hash_block_size - 1]
        if block.block_hash is None or get_block_hash(block.block_hash) != wanted:
            return None
        return self._source(group, count - 1, [block])

    def _is_cached(self, group: int, number: int) -> bool:
        """What only other hosts have, and was recomputed for being too slow to load, is worth having here."""
        # A load may have failed for another host's share, which no lookup here shows.
        tier = self.found.tier(group, number) if self.found and self.may_load else Tier.NONE
        return tier != Tier.NONE and (tier <= Tier.DISK or number * self.geometry.chunk_tokens < self.loaded.stop)

    def _source(self, group: int, number: int, blocks: Sequence[KVCacheBlock], first_block: int = 0) -> Source:
        # A window or a state is of use without the one before it.
        parent = self.chain.keys[number - 1] if number and self.geometry.groups[group].is_full else NO_KEY
        ids = [block.block_id for block in blocks]
        chunk = Chunk(self.chain.keys[number], ids, parent, group, first_block)
        return Source(chunk, self.request, number, self.chain.root)
