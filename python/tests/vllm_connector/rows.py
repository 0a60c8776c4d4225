"""A worker whose pages are rows of heads, as FlashAttention's are, so that engines of any shape expect the same KV."""

import hashlib
from dataclasses import replace
from functools import lru_cache, partial
from unittest import mock

import torch
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from telpher.vllm._writers import Writer

from .layers import BLOCK, FULL
from .rank import Rank


class RowRank(Rank):
    def __init__(self, config, cache, *arguments, heads=4, backend="flash_attn.FlashAttentionImpl", **named):
        """heads is the number that the whole model has, or None if it cuts them in a way of its own."""
        specs = {name: spec for group in cache.kv_cache_groups for name, spec in group.kv_cache_specs.items()}
        owner = "vllm.model_executor.models.llama.LlamaAttention"
        latent = Writer("mla.flashmla.FlashMLAImpl", owner, 1)
        self._writers = {
            name: latent if isinstance(spec, MLAAttentionSpec) else Writer(backend, owner, heads)
            for name, spec in sorted(specs.items())
        }
        with mock.patch("telpher.vllm._connector.find_writers", return_value=self._writers):
            super().__init__(config, cache, *arguments, **named)

    def _page(self, work, name, spec, end, like):
        *_, heads, kernel_rows, size = like.shape
        ranks = self._config.parallel_config.tensor_parallel_size
        first = self._number % ranks * (self._writers[name].heads or heads * ranks) // ranks
        prefixes = _prefixes(tuple(work.tokens), work.flavour + name)
        data = b"".join(
            hashlib.shake_128(b"".join(prefixes[token : token + 1]) + bytes([head])).digest(size)
            for token in range(end - spec.block_size, end)
            for head in range(first, first + heads)
        )
        rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, kernel_rows, heads, size)
        return rows.transpose(1, 2).reshape(like.shape)


@lru_cache(16)
def _prefixes(tokens, flavour):
    digests = [flavour.encode()]
    for token in tokens:
        digests.append(hashlib.sha256(digests[-1] + str(token).encode()).digest())
    return digests[1:]


def as_rows(ranks=1, heads=4, block=BLOCK, layers=(FULL, FULL), spec=None, is_cut_alike=True, **writer):
    """Returns the options of an Engine whose model has so many KV heads. spec has further changes to each layer's."""

    def cut(layer):
        own = 1 if isinstance(layer.spec, MLAAttentionSpec) else max(1, heads // ranks)
        return replace(layer, spec=replace(layer.spec, num_kv_heads=own, block_size=block, **spec or {}))

    return {
        "layers": [cut(layer) for layer in layers],
        "make_rank": partial(RowRank, heads=heads if is_cut_alike else None, **writer),
        "tensor_parallel_size": ranks,
        "block_size": block,
    }
