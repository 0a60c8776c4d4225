"""Keeps the KV caches of a Transformers model's prompts in Telpher."""

import struct
from collections.abc import Sequence

import torch
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

import telpher

BLOCK_TOKENS = 16


class PromptCache:
    """Transformers makes new tensors at every step, so one prompt at a time passes through fixed, paged ones."""

    def __init__(
        self, cache: telpher.Cache, model: PreTrainedModel, *, weights: str, max_tokens: int, chunk_blocks: int = 16
    ) -> None:
        self.config, self.chunk_blocks = model.config, chunk_blocks
        self.chunk_tokens = chunk_blocks * BLOCK_TOKENS
        self.max_chunks = max(1, max_tokens // self.chunk_tokens)
        with torch.no_grad():
            sample = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True).past_key_values
        if any(type(layer) is not DynamicLayer for layer in sample.layers):
            raise ValueError(f"{type(model).__name__} has layers without full attention, which this example lacks")
        # For each layer's keys and values: [token, head, element].
        tokens = self.max_chunks * self.chunk_tokens
        self.states = [state.new_empty(tokens, state.shape[1], state.shape[3]) for state in states_of(sample)]
        paged = [state.unflatten(0, (-1, BLOCK_TOKENS)) for state in self.states]
        identity = telpher.Identity(
            model=model.name_or_path or type(model).__name__,
            weights=weights,
            data_type=str(model.dtype),
            groups=[telpher.Group([telpher.page_bytes(tensor) for tensor in paged], chunk_blocks)],
            extra={"config": model.config.to_json_string(), "page": "token, head, element"},
        )
        self.namespace = cache.namespace(identity)
        self.worker = self.namespace.attach(paged)

    def chunks(self, tokens: Sequence[int]) -> list[telpher.Chunk]:
        """Returns the prompt's whole chunks."""
        chunks, parent = [], telpher.NO_KEY
        for i in range(min(len(tokens) // self.chunk_tokens, self.max_chunks)):
            own = tokens[i * self.chunk_tokens : (i + 1) * self.chunk_tokens]
            key = telpher.next_key(parent, struct.pack(f"<{len(own)}I", *own))
            chunks.append(telpher.Chunk(key, range(i * self.chunk_blocks, (i + 1) * self.chunk_blocks), parent))
            parent = key
        return chunks

    def save(self, tokens: Sequence[int], past: DynamicCache) -> None:
        """Stores the cache that the model has computed for these tokens."""
        chunks = self.chunks(tokens)
        length = len(chunks) * self.chunk_tokens
        for ours, theirs in zip(self.states, states_of(past), strict=True):
            ours[:length] = theirs[0, :, :length].transpose(0, 1)
        self.worker.store(chunks, wait=True).wait()

    def restore(self, tokens: Sequence[int]) -> DynamicCache:
        """Returns the cache of the longest prefix that can be loaded, which may be empty."""
        chunks = self.chunks(tokens)
        with self.namespace.lookup([chunk.key for chunk in chunks], hold=60) as match:
            results = self.worker.load(chunks[: match.prefix]).wait(check=False)
        # Everything from the first failed chunk on is left to be recomputed.
        loaded = next((i for i, result in enumerate(results) if result.error), len(results))
        past = DynamicCache(config=self.config)
        if loaded:
            states = [state[None, : loaded * self.chunk_tokens].transpose(1, 2) for state in self.states]
            for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
                past.update(keys, values, layer)
        return past


def states_of(past: DynamicCache) -> list[torch.Tensor]:
    """Returns each layer's keys and values, as [batch, head, token, element]."""
    return [state for layer in past.layers for state in (layer.keys, layer.values)]
