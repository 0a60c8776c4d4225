"""Says what is known of how each attention layer fills its pages. Only code that has been read is listed here."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, KVQuantMode

from ._layers import STOCK_LAYERS, STOCK_OWNERS
from ._sources import model_configs


class Row(Enum):
    """The least of a head that lies together, whatever its neighbours hold."""

    KEY_AND_VALUE = "key and value"
    LATENT = "latent and rotary part"
    # The back end orders a block's elements to suit its size and the processor.
    BLOCK = "block"


_PLAIN = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
# Each row ends in its own scales.
_SCALED = (KVQuantMode.INT8_PER_TOKEN_HEAD, KVQuantMode.FP8_PER_TOKEN_HEAD, KVQuantMode.INT4_PER_TOKEN_HEAD)
# NVFP4 is in no list: FlashInfer keeps a whole page's scales after its data.
BACKENDS = {
    "flash_attn.FlashAttentionImpl": (Row.KEY_AND_VALUE, _PLAIN),
    "flashinfer.FlashInferImpl": (Row.KEY_AND_VALUE, _PLAIN),
    "triton_attn.TritonAttentionImpl": (Row.KEY_AND_VALUE, _PLAIN + _SCALED),
    "cpu_attn.CPUAttentionBackendImpl": (Row.BLOCK, _PLAIN),
    "mla.cpu_mla.CPUMLAImpl": (Row.LATENT, _PLAIN),
    "mla.cutlass_mla.CutlassMLAImpl": (Row.LATENT, _PLAIN),
    "mla.flashattn_mla.FlashAttnMLAImpl": (Row.LATENT, _PLAIN),
    "mla.flashinfer_mla.FlashInferMLAImpl": (Row.LATENT, _PLAIN),
    "mla.flashmla.FlashMLAImpl": (Row.LATENT, _PLAIN),
    "mla.triton_mla.TritonMLAImpl": (Row.LATENT, _PLAIN),
}


class Writer(NamedTuple):
    backend: str
    # The class that computes the keys and values, which may order a key's elements as it likes.
    owner: str
    # How many the whole model has, if every rank is known to have its own run of them, in order.
    heads: int | None

    def row(self, spec: KVCacheSpec) -> Row | None:
        row, modes = BACKENDS.get(self.backend, (None, ()))
        if not isinstance(spec, AttentionSpec) or spec.kv_quant_mode not in modes:
            return None
        is_packed = spec.state_content_bytes is not None and spec.kv_quant_mode not in _SCALED
        return None if is_packed or spec.num_head_slots is not None or spec.tokens_per_state != 1 else row

    def is_stock(self) -> bool:
        """Other models have code for each kind of device, and may pick it by the back end."""
        return self.owner.startswith(STOCK_OWNERS)


def find_writers(config: VllmConfig, models: Sequence[torch.nn.Module]) -> dict[str, Writer]:
    """Goes by layers' names, in the order of the models."""
    declared = set(_declared_heads(config))
    writers = {}
    for owner in (module for model in models for module in model.modules()):
        for layer in owner.children():
            if type(layer) in STOCK_LAYERS:
                backend = _name(layer.impl).removeprefix("vllm.v1.attention.backends.")
                heads = 1 if isinstance(layer, MLAAttention) else _heads(config, owner, layer, declared)
                writers[layer.layer_name] = Writer(backend, _name(owner), heads)
    return writers


def _heads(config: VllmConfig, owner: torch.nn.Module, layer: Any, declared: set[int]) -> int | None:
    """vLLM's own projection gives each rank its run of heads. A model that pads them has more than it declares."""
    match [module for module in owner.modules() if isinstance(module, QKVParallelLinear)]:
        case [projection] if (
            type(projection) is QKVParallelLinear
            and _name(owner).startswith(STOCK_OWNERS)
            and projection.tp_size == config.parallel_config.tensor_parallel_size
            and (projection.num_kv_heads, projection.head_size) == (layer.num_kv_heads, layer.head_size)
            and projection.total_num_kv_heads in declared
        ):
            return int(projection.total_num_kv_heads)
    return None


def _declared_heads(config: VllmConfig) -> Iterator[int]:
    for model in model_configs(config):
        shapes = model.model_arch_config
        yield from (shapes[layer].total_num_kv_heads for layer in range(shapes.total_num_hidden_layers))


def _name(instance: object) -> str:
    return f"{type(instance).__module__}.{type(instance).__qualname__}"
