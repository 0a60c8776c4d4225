"""Supplies what SGLang lacks on a CPU without its compiled kernels."""

import sys
from unittest import mock

import torch
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

from telpher.connector.hooks import intercept


def supply():
    AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
    for getter in "get_key_buffer", "get_value_buffer":
        intercept(SWAKVPool, getter, _by_full_slots)
    torch.cuda.synchronize = torch.cpu.synchronize
    for unused in "kda", "gdn":
        sys.modules[f"sglang.srt.layers.attention.linear.{unused}_backend"] = mock.MagicMock()
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    Mamba2AttnBackend.init_forward_metadata = lambda backend, batch: None
    Mamba2AttnBackend.forward = _recur
    # Its adapters ask for page-locked memory.
    torch.Tensor.pin_memory = lambda tensor: tensor
    for maker in "tensor", "zeros":
        intercept(torch, maker, lambda make, *arguments, pin_memory=False, **named: make(*arguments, **named))


def _by_full_slots(get, pool, layer):
    """torch_native writes a window to its own slots, but reads it by those of full attention."""
    buffer = get(pool, layer)
    return buffer[pool.full_to_swa_index_mapping] if pool.layers_mapping[layer][1] else buffer


def _recur(backend, mixer, hidden_states, output, layer_id, forward_batch, **_):
    """Stands in for Mamba's kernels: a slowly fading sum in each state, saved where the scheduler asks for it."""
    batch, requests = forward_batch, backend.req_to_token_pool
    cache = requests.mamba2_layer_cache(layer_id)
    states = [state.flatten(1)[:, : hidden_states.shape[1]] for state in (cache.temporal, cache.conv[0])]
    slots, results = requests.get_mamba_indices(batch.req_pool_indices), []
    is_decode = batch.forward_mode.is_decode()
    for row, tokens in enumerate(hidden_states.split(1 if is_decode else batch.extend_seq_lens_cpu)):
        is_tracked, saved_after = batch.mamba_track_mask is not None and batch.mamba_track_mask[row], 1
        if is_tracked and not is_decode:
            saved_after = batch.mamba_track_aligned_lens()[row]
        for count, token in enumerate(tokens, 1):
            for state, fading in zip(states, (0.995, -0.99), strict=True):
                state[slots[row]] = state[slots[row]] * fading + token
                if is_tracked and count == saved_after:
                    state[batch.mamba_track_indices[row]] = state[slots[row]]
            results.append(sum(state[slots[row]] for state in states) / 8)
    return torch.stack(results)
