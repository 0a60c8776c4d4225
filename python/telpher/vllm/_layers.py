"""Knows which of vLLM's layers wait for their own load, and makes a step wait for the others."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import is_breakable_cudagraph_enabled
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention

from .. import Job
from ..connector.running import wait_for_layer
from ._log import logger

# These call wait_for_layer_load before they read. Before that they write, but only to blocks after the hit's.
STOCK_LAYERS = (Attention, ChunkedLocalAttention, MLAAttention)
# Models that are defined elsewhere may reach into a layer's cache with kernels of their own.
STOCK_OWNERS = ("vllm.model_executor.models.", "vllm.model_executor.layers.mla", "transformers.models.")


def hooked_layers(model: torch.nn.Module) -> list[str]:
    """Returns the names, in order, of the layers whose cache nothing reads before they have called the connector."""
    return [
        layer.layer_name
        for owner in model.modules()
        if type(owner).__module__.startswith(STOCK_OWNERS)
        for layer in owner.children()
        if type(layer) in STOCK_LAYERS
    ]


class Gate:
    """Makes the current stream wait for a step's loads. Hooked layers count from 1, and all the others are layer 0."""

    def __init__(self, config: VllmConfig, hooked: Sequence[str], cached: Collection[str]) -> None:
        self._compilation = config.compilation_config
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys(hooked), 1) if name in cached}
        self._last = len(hooked)
        self._trusts_hooks = bool(self.numbers)
        # Each job, with the seconds that it may keep a step waiting.
        self._jobs: Sequence[tuple[Job, float]] = ()
        self._unheard: set[str] = set()

    def hides_loads(self) -> bool:
        """Says whether a step with a prompt in it will compute while it loads."""
        return self._calls_hooks(self._compilation.cudagraph_mode.mixed_mode())

    def _calls_hooks(self, mode: CUDAGraphMode) -> bool:
        compilation = self._compilation
        splits = compilation.is_attention_compiled_piecewise() or is_breakable_cudagraph_enabled(compilation)
        return self._trusts_hooks and (mode == CUDAGraphMode.NONE or (mode == CUDAGraphMode.PIECEWISE and splits))

    def open(self, jobs: Sequence[tuple[Job, float]], context: Any) -> None:
        """Is for just before the forward pass, which has no metadata if it is one graph or in micro-batches."""
        self._jobs, self._unheard = jobs, set()
        if not jobs:
            return
        if isinstance(context.attn_metadata, dict) and self._calls_hooks(context.cudagraph_runtime_mode):
            self._unheard = set(self.numbers)
            self._wait(0)
        else:
            self.close()

    def wait_for(self, name: str) -> None:
        if self._jobs and (number := self.numbers.get(name)):
            self._wait(number)
            self._unheard.discard(name)

    def close(self) -> bool:
        """Waits for the rest. Returns False if a layer may have been read without waiting."""
        self._wait(self._last)
        unheard, self._jobs, self._unheard = self._unheard, (), set()
        if unheard:
            logger.warning(
                "%s did not wait for Telpher's load, so the request is recomputed. "
                "From now on a step waits for the whole of a load before it begins",
                min(unheard),
            )
            self._trusts_hooks = False
        return not unheard

    def _wait(self, layer: int) -> None:
        wait_for_layer(self._jobs, layer)
