"""Collects everything that decides the bytes of an engine's pages."""

import hashlib
import platform
from collections.abc import Mapping, Sequence

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.config.utils import normalize_value
from vllm.v1.kv_cache_interface import KVCacheConfig

from .. import Group, Identity
from ._factors import engine_factors
from ._geometry import Geometry
from ._log import logger
from ._settings import Settings
from ._sources import UnprovableError, fingerprint_weights, model_configs


def engine_start_ns(config: VllmConfig) -> int:
    """Returns a time before any weights were read. vLLM names an instance after it, and under Ray adds "_dp1"."""
    return int(config.instance_id.partition("_")[0])


def build_identity(
    config: VllmConfig,
    cache: KVCacheConfig,
    settings: Settings,
    geometry: Geometry,
    layers: Mapping[str, torch.Tensor],
    pages: Sequence[Sequence[torch.Tensor]],
    models: Sequence[torch.nn.Module],
) -> Identity:
    """Is for workers, since only they know the attention back end. They hand the result to the scheduler."""
    ranks = config.parallel_config.tensor_parallel_size
    replicated = ranks > 1 and cache.kv_tp_replicas == ranks
    groups = [
        Group(
            page_bytes=tuple(tensor.shape[1] for tensor in tensors),
            chunk_blocks=shape.kept_blocks,
            replicated=replicated,
        )
        for shape, tensors in zip(geometry.groups, pages, strict=True)
    ]
    factors = engine_factors(config, engine_start_ns(config))
    doubts = [f"it cannot compare {name} with theirs" for name in factors.unprovable]
    try:
        weights = settings.weights or fingerprint_weights(config, models, engine_start_ns(config))
    except UnprovableError as cause:
        doubts.append(str(cause))
    if doubts:
        logger.warning("Telpher shares nothing with other engines, since %s", ", and ".join(doubts))
        weights = f"unknown {platform.node()} {config.instance_id} {config.parallel_config.data_parallel_index}"
    return Identity(
        model=config.model_config.model,
        weights=weights,
        data_type=f"{config.model_config.dtype} {config.cache_config.cache_dtype}",
        ranks=ranks,
        groups=tuple(groups),
        extra={
            "vllm": vllm.__version__,
            "chunk_tokens": str(geometry.chunk_tokens),
            "hardware": _hardware(pages[0][0].device),
            "model": _digest([_describe_model(model) for model in model_configs(config)]),
            "attention": _digest(config.attention_config),
            # Such an engine promises the same bits whatever the batch, which another's chunks would break.
            "batch_invariant": str(vllm.envs.VLLM_BATCH_INVARIANT),
            "layout": _digest(_describe_layout(config, cache, layers)),
            **factors.digests,
        },
    )


def _describe_model(model: ModelConfig) -> object:
    """vLLM's own list of what shapes the computation covers RoPE, quantisation and --hf-overrides."""
    media = model.multimodal_config
    return model.compile_factors(), media and (
        media.mm_processor_kwargs,
        media.media_io_kwargs,
        media.video_pruning_rate,
        media.video_pruning_method,
        media.mm_encoder_attn_dtype,
    )


def _describe_layout(config: VllmConfig, cache: KVCacheConfig, layers: Mapping[str, torch.Tensor]) -> object:
    modules = config.compilation_config.static_forward_context
    switches = {name: getattr(vllm.envs, name) for name in vllm.envs.environment_variables if "LAYOUT" in name}
    described: list[object] = [config.cache_config.kv_cache_layout, switches, config.num_hash_lookahead_tokens]
    for group in cache.kv_cache_groups:
        described.append(group.manager_config.params)
        for name, spec in group.kv_cache_specs.items():
            backend = modules[name].get_attn_backend() if name in modules else None
            described.append((name, repr(spec), backend, tuple(layers[name].shape[1:])))
    return described


def _hardware(device: torch.device) -> str:
    """A back end may order a page's elements to suit the instructions that it finds."""
    if device.type == "cuda":
        return "cuda {}.{}".format(*torch.cuda.get_device_capability(device))
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} amx={torch.cpu._is_amx_tile_supported()}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(normalize_value(value)).encode()).hexdigest()
