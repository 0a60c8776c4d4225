"""Collects what decides the values in an engine's pages, and nothing else.

Each worker describes what it sees, which in a pipeline is only its own stage. The identity is made of those.
"""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .. import DescribedGroup, Group, Identity
from ..connector.geometry import Geometry
from ..connector.models import hardware
from ..connector.settings import Settings
from ..connector.weights import UnprovableError, unless_in_doubt
from ._factors import engine_factors
from ._fields import agreed, agreed_fields, digest
from ._layout import Pages
from ._log import logger
from ._models import is_quantised, is_quantised_by_shard, model_fields
from ._rows import Rows, Shape
from ._sources import BY_RANK_LOADERS, fingerprint_companions, fingerprint_weights, load_formats


@dataclass(frozen=True)
class Description:
    """What one worker knows. It pickles."""

    weights: str
    # If there are any, no other engine shares the chunks.
    doubts: tuple[str, ...]
    # Tells this run from any other.
    instance: str
    # Those that any engine has which computes the same values.
    fields: dict[str, str]
    # Those of them that are settings away from their defaults.
    departures: tuple[str, ...]
    hardware: str
    is_quantised_by_shard: bool
    # The worker's caches as rows, in the model's order, or else why they cannot be seen so.
    shapes: tuple[Shape, ...]
    obstacle: str
    # And as opaque pages, with a digest of all that orders their bytes.
    pages: tuple[Group, ...]
    layout: str


def engine_start_ns(config: VllmConfig) -> int:
    """Returns a time before any weights were read. vLLM names an instance after it, and under Ray adds "_dp1"."""
    return int(config.instance_id.partition("_")[0])


def describe_worker(
    config: VllmConfig,
    cache: KVCacheConfig,
    settings: Settings,
    geometry: Geometry,
    layers: Mapping[str, torch.Tensor],
    pages: Pages,
    rows: Rows,
    models: Sequence[torch.nn.Module],
) -> Description:
    started_ns = engine_start_ns(config)
    factors = engine_factors(config, started_ns)
    doubts = [f"it cannot compare {name} with theirs" for name in factors.unprovable]
    weights, companions = settings.weights or "", {}
    try:
        if not weights:
            weights, companions = (
                fingerprint_weights(config, models, started_ns),
                fingerprint_companions(config, started_ns),
            )
    except UnprovableError as cause:
        doubts.append(str(cause))
    ranks = config.parallel_config.tensor_parallel_size
    replicated = ranks > 1 and cache.kv_tp_replicas == ranks
    return Description(
        weights=weights,
        doubts=tuple(doubts),
        instance=f"{platform.node()} {config.instance_id} {config.parallel_config.data_parallel_index}",
        fields={
            **model_fields(config, models, by_name=bool(settings.weights)),
            **companions,
            **factors.fields,
            "vllm": vllm.__version__,
            "chunk_tokens": str(geometry.chunk_tokens),
            "lookahead_tokens": str(config.num_hash_lookahead_tokens),
            # Such an engine promises the same bits whatever the batch, which another's chunks would break.
            "batch_invariant": str(vllm.envs.VLLM_BATCH_INVARIANT),
            "managers": digest([(group.manager_cls, group.manager_config.params) for group in cache.kv_cache_groups]),
        },
        departures=tuple(factors.fields),
        hardware=hardware(next(iter(layers.values())).device),
        is_quantised_by_shard=is_quantised_by_shard(config, models),
        shapes=rows.shapes,
        obstacle=rows.obstacle,
        pages=tuple(
            Group(tuple(tensor.shape[1] for tensor in tensors), shape.kept_blocks, replicated)
            for shape, tensors in zip(geometry.groups, pages.tensors, strict=True)
        ),
        layout=digest(describe_layout(config, cache, layers)),
    )


def build_identity(config: VllmConfig, stages: Sequence[Sequence[Description]]) -> Identity:
    """Takes the descriptions of each stage's ranks, or of one for each. Every worker gets the same from the same."""
    workers = [worker for stage in stages for worker in stage]
    fields = agreed_fields([worker.fields for worker in workers])
    doubts = (doubt for worker in workers for doubt in worker.doubts)
    weights = unless_in_doubt(agreed([worker.weights for worker in workers]), doubts, workers[0].instance)
    groups: Sequence[Group | DescribedGroup]
    if obstacle := _obstacle(config, stages):
        logger.info_once("Telpher shares only with engines of these parallel sizes, blocks and layout: %s", obstacle)
        groups, firsts = [_joined(parts) for parts in zip(*(stage[0].pages for stage in stages), strict=True)], []
        fields |= _opaque_fields(config, workers)
    else:
        shapes = [shape for stage in stages for shape in stage[0].shapes]
        groups, is_cut_alike = _described_groups(config, shapes)
        firsts = list(accumulate((len(stage[0].shapes) for stage in stages[:-1]), initial=0))
        fields |= _described_fields(config, workers, shapes, is_cut_alike)
    if any(worker.is_quantised_by_shard for worker in workers):
        logger.info_once("Telpher shares only with engines of these parallel sizes: each rank quantises its own part")
        fields["shards"] = _shards(config)
    if (formats := load_formats(config)) & {"dummy", *BY_RANK_LOADERS}:
        logger.info_once("Telpher shares only with engines of these parallel sizes: each rank has weights of its own")
        fields["shards"] = f"{_shards(config)} pipeline={config.parallel_config.pipeline_parallel_size}"
    if "dummy" in formats:
        # Each kind of device draws other numbers from the same seed.
        fields["dummy_weights"] = agreed([worker.hardware for worker in workers])
    return Identity(
        model=config.model_config.architecture,
        label=config.model_config.model,
        weights=weights,
        data_type=f"{config.model_config.dtype} {config.cache_config.cache_dtype}",
        ranks=config.parallel_config.tensor_parallel_size,
        stages=firsts,
        groups=groups,
        extra=fields,
    )


def _joined(parts: Sequence[Group]) -> Group:
    return replace(parts[0], page_bytes=[size for part in parts for size in part.page_bytes])


def _obstacle(config: VllmConfig, stages: Sequence[Sequence[Description]]) -> str:
    """Says why the cache cannot be cut another way, if it cannot."""
    parallel = config.parallel_config
    shapes = [shape for stage in stages for shape in stage[0].shapes]
    kinds = {(shape.group, shape.rank_heads, shape.row_bytes, shape.chunk_rows) for shape in shapes}
    obstacles = {
        "batch-invariant mode promises the same bits": vllm.envs.VLLM_BATCH_INVARIANT,
        "ranks divide the tokens": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        **{worker.obstacle: True for stage in stages for worker in stage if worker.obstacle},
        "a stage has no cache": not all(stage[0].shapes for stage in stages),
        "a stage's ranks differ": any(worker.shapes != stage[0].shapes for stage in stages for worker in stage),
        "a group's layers differ in their heads": len(kinds) > len({shape.group for shape in shapes}),
    }
    return next((obstacle for obstacle, is_there in obstacles.items() if is_there), "")


def _described_groups(config: VllmConfig, shapes: Sequence[Shape]) -> tuple[list[DescribedGroup], bool]:
    """Also says whether other numbers of ranks see the same heads. If not, every rank's count as its own."""
    groups, is_cut_alike = [], True
    for group in sorted({shape.group for shape in shapes}):
        layers = [number for number, shape in enumerate(shapes) if shape.group == group]
        first = shapes[layers[0]]
        heads = first.heads
        if heads is None or any(shapes[number].heads != heads for number in layers):
            heads, is_cut_alike = first.rank_heads * config.parallel_config.tensor_parallel_size, False
        groups.append(
            DescribedGroup(layers=layers, heads=heads, row_bytes=first.row_bytes, chunk_rows=first.chunk_rows)
        )
    return groups, is_cut_alike


def _described_fields(
    config: VllmConfig, workers: Sequence[Description], shapes: Sequence[Shape], is_cut_alike: bool
) -> dict[str, str]:
    fields = {
        "rows": "; ".join(sorted({shape.form for shape in shapes})),
        "layers": digest([(shape.name, shape.form, shape.content) for shape in shapes]),
    }
    # The device picks the kernels for quantised weights, and those differ in how they round activations.
    if is_quantised(config) or not all(shape.is_portable for shape in shapes):
        fields["hardware"] = agreed([worker.hardware for worker in workers])
    if not is_cut_alike:
        logger.info_once("Telpher shares only with engines of this tensor-parallel size: the model cuts its own heads")
        fields["tensor_parallel_size"] = str(config.parallel_config.tensor_parallel_size)
    return fields


def _opaque_fields(config: VllmConfig, workers: Sequence[Description]) -> dict[str, str]:
    return {
        "hardware": agreed([worker.hardware for worker in workers]),
        "block_size": str(config.cache_config.block_size),
        "kv_cache_layout": str(config.cache_config.kv_cache_layout),
        "attention": digest(config.attention_config),
        "layers": agreed([worker.layout for worker in workers]),
    }


def _shards(config: VllmConfig) -> str:
    parallel = config.parallel_config
    # Experts are cut over the data-parallel ranks too.
    experts = f" data={parallel.data_parallel_size} experts={parallel.enable_expert_parallel}"
    return f"tensor={parallel.tensor_parallel_size}{experts if config.model_config.is_moe else ''}"


def describe_layout(config: VllmConfig, cache: KVCacheConfig, layers: Mapping[str, torch.Tensor]) -> object:
    modules = config.compilation_config.static_forward_context
    switches = {name: getattr(vllm.envs, name) for name in vllm.envs.environment_variables if "LAYOUT" in name}
    described: list[object] = [config.cache_config.kv_cache_layout, switches, config.num_hash_lookahead_tokens]
    for group in cache.kv_cache_groups:
        described.append(group.manager_config.params)
        for name, spec in group.kv_cache_specs.items():
            backend = modules[name].get_attn_backend() if name in modules else None
            described.append((name, repr(spec), backend, tuple(layers[name].shape[1:])))
    return described
