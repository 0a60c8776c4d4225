"""Sees SGLang's pools as groups of pages, without copying. Only pools whose code has been read are taken."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import mamba_checkpoint_grid

from ..connector.geometry import CacheGroup, Geometry

# A lookup tries each place at which a short chunk may end, and SGLang's pages may be single tokens.
_SHORT_STEP_TOKENS = 16


@dataclass(frozen=True)
class Pool:
    """Layers that share their slots, which one component of SGLang's tree keeps."""

    component: ComponentType
    group: CacheGroup
    # So many slots make a block.
    block_slots: int
    # Those of attention have the shape (pages, heads, tokens, a row's elements), and those of states (slots, ...).
    tensors: list[torch.Tensor]
    # The model's layer of each tensor.
    layers: list[int]
    # What decides the order of their elements, beside their shapes.
    form: str

    def first_needed(self) -> Callable[[int], int]:
        """Returns, for the end of a hit, the first token for which SGLang wants a slot."""
        size, reach = self.group.block_tokens, self.group.reach
        if self.group.is_state:
            return lambda end: end - 1
        return lambda end: max(0, math.ceil(end / size) * size - reach) if reach else 0


def find_pools(tree: Any) -> list[Pool]:
    """Returns one for each of the tree's components, in their order."""
    whole, page = tree.token_to_kv_pool_allocator.get_kvcache(), tree.page_size
    full = CacheGroup(page, is_full=True)
    if type(whole) is SWAKVPool:
        places = whole.layers_mapping.items()
        fulls, windows = ({layer: at for layer, (at, is_window) in places if is_window == kind} for kind in (0, 1))
        window = CacheGroup(page, reach=math.ceil(tree.sliding_window_size / page) * page)
        pools = [
            _attention(ComponentType.FULL, full, whole.full_kv_pool, fulls),
            _attention(ComponentType.SWA, window, whole.swa_kv_pool, windows),
        ]
    elif type(whole) is HybridLinearKVPool:
        pools = [_attention(ComponentType.FULL, full, whole.full_kv_pool, whole.full_attention_layer_id_mapping)]
    else:
        pools = [_attention(ComponentType.FULL, full, whole, {layer: layer for layer in range(whole.layer_num)})]
    if tree.is_mamba_enabled:
        pools.append(_states(tree))
    if tuple(pool.component for pool in pools) != tree.tree_components:
        raise ValueError(f"Telpher does not support {type(whole).__name__} under a tree of {tree.tree_components}")
    return pools


def geometry_of(pools: Sequence[Pool], chunk_tokens: int | None) -> Geometry:
    geometry = Geometry.of([pool.group for pool in pools], chunk_tokens)
    step = math.lcm(geometry.aligned_tokens, _SHORT_STEP_TOKENS)
    return replace(geometry, aligned_tokens=math.gcd(step, geometry.chunk_tokens))


def _attention(component: ComponentType, group: CacheGroup, pool: Any, places: Mapping[int, int]) -> Pool:
    """places has each of the model's layers, with its place in the pool."""
    if type(pool) is MLATokenToKVPool and not pool.use_dsa:
        buffers, layout, form = [pool.kv_buffer], "nhd", "latent"
    elif type(pool) is MHATokenToKVPool and not pool.is_quantized_kv_cache and pool.kv_cache_layout in ("nhd", "hnd"):
        buffers, layout, form = [pool.k_buffer, pool.v_buffer], pool.kv_cache_layout, "key, then value"
    else:
        raise ValueError(
            f"Telpher does not support this {type(pool).__name__}, since it does not know all that its pages hold: "
            "it takes plain keys and values, or a plain latent cache, of 8 bits or more"
        )
    if not places:
        raise ValueError(f"Telpher does not support a model without layers of {component} attention in its cache")
    page = group.block_tokens
    pages = pool.size // page + 1
    tensors = [
        buffer[place][:pages]
        if layout == "hnd"
        else buffer[place][: pages * page].unflatten(0, (pages, page)).transpose(1, 2)
        for _, place in sorted(places.items())
        for buffer in buffers
    ]
    layers = [layer for layer in sorted(places) for _ in buffers]
    return Pool(component, group, page, tensors, layers, f"{form} in {pool.dtype}")


def _states(tree: Any) -> Pool:
    requests = tree.req_to_token_pool
    if requests.mamba_ckpt_pool is not None or requests.short_conv_pool.enabled or requests.ngram_pool.enabled:
        raise ValueError("Telpher does not support int8 checkpoints of recurrent states, or states beside the usual")
    if not tree.enable_mamba_extra_buffer:
        raise ValueError(
            "Telpher does not support recurrent layers without --mamba-radix-cache-strategy extra_buffer, "
            "since SGLang then keeps no state at a chunk's end"
        )
    cache = requests.mamba_pool.mamba_cache
    states = [state for state in (cache.temporal, *cache.conv) if state.numel()]
    tensors = [state[place] for _, place in sorted(requests.mamba_map.items()) for state in states]
    layers = [layer for layer in sorted(requests.mamba_map) for _ in states]
    group = CacheGroup(mamba_checkpoint_grid(tree.page_size), is_state=True)
    return Pool(ComponentType.MAMBA, group, 1, tensors, layers, f"states in {[state.dtype for state in states]}")
