"""Refuses, at start-up, the engines whose cache Telpher could get wrong."""

from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..connector.lockstep import Schedulers
from ..connector.settings import Settings
from ._lockstep import schedulers_of

# Subclasses free and reuse blocks by rules of their own, so only these very classes will do.
_MANAGERS = (FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager, MambaManager)


def check_engine(config: VllmConfig, cache: KVCacheConfig) -> None:
    parallel, model = config.parallel_config, config.model_config
    device = config.device_config.device_type
    unsupported = {
        "prefill context parallelism, since vLLM does not introduce all of its ranks to a connector": (
            parallel.prefill_context_parallel_size > 1
        ),
        f"{device} devices, since it reaches only CUDA's memory and the host's": device not in ("cuda", "cpu"),
        "a model without a KV cache, which has nothing to keep": not cache.kv_cache_groups,
        "a model whose KV depends on later tokens, since no other prompt could use it": _reads_ahead(config),
        "pooling over the whole prompt, which needs the output of the tokens that a hit skips": (
            model.runner_type == "pooling" and not model.is_prefix_caching_supported
        ),
        "auxiliary outputs, such as routed experts, which a hit would lack": config.aux_output_config.enabled,
        "Mamba layers without --enable-prefix-caching, since vLLM then keeps no state at a chunk's end": (
            cache.has_mamba_layers and not config.cache_config.enable_prefix_caching
        ),
        "ReplaySSM, which keeps state outside the pages": config.cache_config.use_replayssm,
    }
    for number, group in enumerate(cache.kv_cache_groups):
        name = f"KV cache group {number} ({group.manager_cls.__name__})"
        unsupported |= {
            f"{name}, which reuses blocks by rules of its own": group.manager_cls not in _MANAGERS,
            f"{name}, which vLLM lets no connector keep by prefix": number not in cache.prefix_cacheable_group_ids,
            f"{name}, whose blocks are in a pool of their own on the host": group.host_resident,
        }
    if reasons := [feature for feature, present in unsupported.items() if present]:
        raise ValueError(f"Telpher does not support {'; or '.join(reasons)}")


def check_company(config: VllmConfig, is_alone: bool) -> None:
    if schedulers_of(config) > 1 and not is_alone:
        raise ValueError(
            "Telpher does not support MultiConnector under the external_launcher executor, "
            "since it cannot keep the ranks' other connectors in agreement"
        )


def check_agreement(config: VllmConfig, settings: Settings, schedulers: Schedulers) -> None:
    """Each scheduler has its own arguments, and these decide what it does without asking the others."""
    transfer = config.kv_transfer_config
    own = {
        "kv_role": transfer and transfer.kv_role,
        "chunk_tokens": settings.chunk_tokens,
        "offload_prompt_only": settings.offload_prompt_only,
        "tenant": settings.tenant and settings.tenant.hex(),
    }
    everyones = schedulers.gather(own)
    for name in own:
        if len(set(values := [given[name] for given in everyones])) > 1:
            raise ValueError(f"Telpher needs the same {name} on every rank, and found {values}")


def may_overlap(config: VllmConfig, cache: KVCacheConfig, hosts: int) -> bool:
    """Says whether a step may read a load that is still under way, and so may compute from one that fails."""
    return not (
        # vLLM copies a recurrent state before it calls any connector.
        cache.has_mamba_layers
        # What a failed load leaves could stop the engine.
        or envs.VLLM_RAISE_ON_LOGIT_NANS
        # Such engines step together, so a wait would hold up batches that this one cannot see.
        or config.parallel_config.data_parallel_size > 1
        # The way to load depends on the clock, and each scheduler has its own.
        or schedulers_of(config) > 1
        # Another host may have to fetch its share from a slow tier, or may have lost it.
        or hosts > 1
    )


def shares_experts(config: VllmConfig) -> bool:
    """Says whether the KV also depends on the weights of other data-parallel engines, which this one cannot check."""
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


def may_overtake(config: VllmConfig, cache: KVCacheConfig) -> bool:
    """Says whether no step under way can touch a block that vLLM hands out.

    It frees a block only once it has the output of every step that used it. But a drafter runs on after that, and
    zeroing is part of the step.
    """
    return config.speculative_config is None and not cache.needs_kv_cache_zeroing


def _reads_ahead(config: VllmConfig) -> bool:
    # Only workers have layers. To vLLM's planner, one that reads the whole prompt looks like any full attention.
    layers = config.compilation_config.static_forward_context.values()
    prefix_lm = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    prefix_lm |= "PrefixLM" in str(config.scheduler_config.scheduler_cls)
    return bool(prefix_lm or config.model_config.is_diffusion or config.attention_config.use_non_causal)


def check_failure_policy(config: VllmConfig) -> None:
    """Is for workers. Under MultiConnector the outer policy counts, which only they can see."""
    transfer = (get_current_vllm_config_or_none() or config).kv_transfer_config
    if transfer is not None and transfer.kv_load_failure_policy != "recompute":
        raise ValueError(
            f"kv_load_failure_policy is {transfer.kv_load_failure_policy!r}, so a chunk that Telpher cannot load would "
            'fail its request: add "kv_load_failure_policy": "recompute" at the top level of --kv-transfer-config'
        )
