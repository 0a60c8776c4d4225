"""Reads vLLM's block tables."""

from collections.abc import Sequence

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import get_block_hash
from vllm.v1.request import Request

from ..connector.progress import Tables


def tables_of(owned: KVCacheBlocks) -> Tables:
    def ids(group: int, positions: range) -> Sequence[int] | None:
        blocks = owned.blocks[group][positions.start : positions.stop]
        if len(blocks) < len(positions) or any(block.is_null for block in blocks):
            return None
        return [block.block_id for block in blocks]

    return ids


def has_state(pool: BlockPool, block: int, request: Request, tokens: int) -> bool:
    """Since vLLM said so, it may have given the block away, or chosen to overwrite it. Both drop its hash."""
    found, number = pool.blocks[block].block_hash, tokens // pool.hash_block_size - 1
    return found is not None and get_block_hash(found) in request.block_hashes[number : number + 1]
