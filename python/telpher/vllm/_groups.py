"""Describes vLLM's KV cache groups."""

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..connector.geometry import CacheGroup


def cache_groups(cache: KVCacheConfig, context_ranks: int) -> list[CacheGroup]:
    """Under decode context parallelism, a block's tokens are spread over the pages of so many ranks."""
    # A pipeline stage has every group, but may have none of its layers.
    return [
        CacheGroup(
            block_tokens=group.block_size * (context_ranks if group.dcp_sharded else 1),
            is_full=group.manager_cls is FullAttentionManager,
            is_state=group.manager_cls is MambaManager,
            reach=None if group.manager_cls is MambaManager else group.sliding_window_reach,
        )
        for group in cache.kv_cache_groups
    ]
