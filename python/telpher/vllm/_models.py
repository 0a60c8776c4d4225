"""Picks, from a model's configuration, what decides its keys and values."""

import dataclasses
import importlib.metadata
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

import torch
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from ..connector.models import has_long_rope, without_origin
from ..connector.verdicts import Verdict
from ._defaults import variable_default
from ._fields import VERDICTS, spell, spell_table
from ._internals import processor_makers
from ._sources import model_configs

# A limit or a default for sampling decides for a model whose source names it, as Llama 4's does.
# These name one, but only to size buffers and graphs, to suppress tokens, or for the kinds of RoPE below.
SIZED_BY_LENGTH = {
    f"vllm.model_executor.{name}"
    for name in (
        *("layers.attention.mla_attention", "models.interfaces", "models.deepseek_v2", "models.gemma3_mm"),
        *("models.gemma4_mm", "models.idefics3", "models.internvl", "models.pixtral", "models.qwen2_vl"),
        *("models.qwen2_5_vl", "models.qwen3_vl", "models.transformers.utils"),
    )
}
SAMPLES_BY_DEFAULTS = {f"vllm.model_executor.models.{name}" for name in ("gemma4_mm", "gemma4_mtp")}
# These take weights and scales as the checkpoint has them, however it is cut.
_FROM_CHECKPOINT = ("fp8", "compressed-tensors", "awq", "auto_awq", "gptq", "auto_gptq", "modelopt", "mxfp4", "gpt_oss")
_REQUANTISERS = ("VLLM_HUMMING_ONLINE_QUANT_CONFIG", "VLLM_FP8_MOE_REQUANT")


def model_fields(config: VllmConfig, models: Sequence[torch.nn.Module], by_name: bool) -> dict[str, str]:
    """by_name is for weights that have no fingerprint, which only their name tells from another model's."""
    sources = _sources(models)
    fields: dict[str, str] = {}
    for prefix, model in zip(("", "draft."), model_configs(config), strict=False):
        found = [*_held(model), *_limits(model, sources), *(_names(model) if by_name else ())]
        fields |= {prefix + name: value for name, value in found}
    return fields


def is_quantised(config: VllmConfig) -> bool:
    """Says whether the weights or the cache are."""
    has_plain_cache = config.cache_config.cache_dtype in ("auto", "float16", "bfloat16")
    return bool(config.quant_config or any(m.quantization for m in model_configs(config)) or not has_plain_cache)


def is_quantised_by_shard(config: VllmConfig, models: Sequence[torch.nn.Module]) -> bool:
    """Says whether a rank may have computed scales from its own part of a tensor."""
    methods = {type(getattr(module, "quant_method", None)) for model in models for module in model.modules()}
    return (
        any("online" in f"{method.__module__} {method.__name__}".lower() for method in methods)
        or any(getattr(envs, name) != variable_default(name) for name in _REQUANTISERS)
        or any(model.quantization and not _comes_quantised(model) for model in model_configs(config))
    )


def _comes_quantised(model: ModelConfig) -> bool:
    scheme = model.model_arch_config.quantization_config
    is_overridden = model.quantization_config or callable(model.hf_overrides) or "quant" in repr(model.hf_overrides)
    # Some kernels take the largest of a rank's heads' scales.
    has_head_scales = "attn_head" in repr(scheme)
    return bool(scheme and model.quantization.startswith(_FROM_CHECKPOINT) and not (is_overridden or has_head_scales))


def _held(model: ModelConfig) -> Iterator[tuple[str, str]]:
    whole = without_origin(model.hf_config.to_dict())
    for key, value in whole.items():
        yield from spell_table(f"config.{key}", value)
    text = without_origin(model.hf_text_config.to_dict())
    if text != whole and text not in whole.values():
        yield "text_config", spell(text)
    yield "runner", model.runner_type
    if "auto_map" in whole:
        yield "trust_remote_code", spell(model.trust_remote_code)
    if model.is_multimodal_model or model.using_transformers_backend():
        yield "transformers", importlib.metadata.version("transformers")
    if model.is_mm_prefix_lm:
        yield "is_mm_prefix_lm", "True"
    media = model.multimodal_config
    # vLLM builds no tower for these, and a model may then use a request's own embeddings in another way.
    # Whether it takes those cannot count: vLLM turns that on for a decode engine, and not for its prefill engine.
    if media:
        for modality in media.limit_per_prompt:
            if not media.get_limit_per_prompt(modality):
                yield f"limit_per_prompt.{modality}", "0"
    for owner in filter(None, (model, media)):
        for field in dataclasses.fields(owner):
            is_held = VERDICTS.get(f"{type(owner).__name__}.{field.name}") is Verdict.HELD
            value = getattr(owner, field.name) if is_held else None
            if value is not None and field.name not in ("hf_config", "hf_text_config", "runner", "trust_remote_code"):
                yield field.name, spell(value, is_choice=not isinstance(value, Mapping))


def _limits(model: ModelConfig, sources: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
    def is_read(setting: str, harmless: set[str]) -> bool:
        return any(text is None or setting in text for name, text in sources.items() if name not in harmless)

    is_long = has_long_rope(model.hf_config.to_dict())
    if envs.VLLM_BATCH_INVARIANT or is_long or is_read("max_model_len", SIZED_BY_LENGTH):
        # vLLM fits the length to the memory only after it has built the model.
        yield "max_model_len", f"{model.max_model_len}{' fitted' if model.original_max_model_len == -1 else ''}"
    if is_read("generation_config", SAMPLES_BY_DEFAULTS):
        defaults = model.try_get_generation_config() | model.override_generation_config
        # Each may be any other, without a token's keys and values changing.
        sampling = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
        yield "generation_config", spell({k: v for k, v in without_origin(defaults).items() if k not in sampling})


def _sources(models: Sequence[torch.nn.Module]) -> dict[str, str | None]:
    """Returns the text of the files that define the models and their processors, or None if one cannot be read."""
    kinds = {base for model in models for module in model.modules() for base in type(module).__mro__}
    names = {kind.__module__ for kind in kinds if issubclass(kind, torch.nn.Module)}
    makers = [maker for model in models for maker in processor_makers(model)]
    theirs = {kind.__module__ for maker in makers for kind in getattr(maker, "__mro__", [maker])}
    # What all processors inherit names the length only to refuse prompts and to profile.
    names |= {name for name in theirs - sys.stdlib_module_names if not name.startswith("vllm.multimodal.")}
    # Transformers' own classes cannot see vLLM's settings.
    return {name: _source(name) for name in names if not name.startswith(("torch.", "transformers."))}


def _source(module: str) -> str | None:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return None


def _names(model: ModelConfig) -> Iterator[tuple[str, str]]:
    # A URL may have a password in it.
    yield "source", spell((os.path.normpath(model.model), model.model_weights, model.revision))
