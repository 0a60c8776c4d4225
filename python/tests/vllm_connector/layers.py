"""Layers of each kind, as vLLM's models describe them to its planner."""

import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec, MLAAttentionSpec

BLOCK = 16
_ATTENTION = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=16, dtype=torch.bfloat16)

FULL = KVCacheLayerConfig(managers.FullAttentionManager.config(), _ATTENTION)
LATENT = KVCacheLayerConfig(
    managers.FullAttentionManager.config(),
    MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.bfloat16, max_tp_shards=1),
)
SHORT_WINDOW = KVCacheLayerConfig(managers.SlidingWindowManager.config(sliding_window=24), _ATTENTION)
LONG_WINDOW = KVCacheLayerConfig(managers.SlidingWindowManager.config(sliding_window=100), _ATTENTION)
LOCAL = KVCacheLayerConfig(managers.ChunkedLocalAttentionManager.config(attention_chunk_size=96), _ATTENTION)
MAMBA = KVCacheLayerConfig(
    managers.MambaManager.config(enable_prefix_caching=True),
    MambaSpec(BLOCK, shapes=((500,),), dtypes=(torch.float32,), page_size_padded=_ATTENTION.page_size_bytes),
)
SINK = KVCacheLayerConfig(managers.SinkFullAttentionManager.config(sink_len=BLOCK), _ATTENTION)
