"""Collects what decides the values in an engine's pages, and nothing else."""

import importlib.metadata
import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention

from .. import DescribedGroup, Group, Identity, page_bytes
from ..connector.geometry import Geometry
from ..connector.log import logger
from ..connector.models import hardware, has_long_rope, without_origin
from ..connector.server import Place
from ..connector.settings import Settings
from ..connector.verdicts import Verdict
from ..connector.weights import UnprovableError, unless_in_doubt
from ._factors import engine_factors
from ._fields import agreed_fields, digest, spell, spell_table
from ._pools import Pool
from ._sources import BY_RANK_LOADERS, engine_start_ns, fingerprint_weights

# With these each token's row is its own, and they ask the pool for a layer's cache before they use it.
_STOCK_BACKENDS = {"torch_native", "triton", "flashinfer", "fa3", "fa4", "flashmla", "trtllm_mla", "trtllm_mha"}
# By heads, the mover needs an address for each head of each page, which for smaller pages is what takes the time.
_LEAST_PAGE_TOKENS_BY_HEADS = 8


class _Shape(NamedTuple):
    group: int


@dataclass(frozen=True)
class Description:
    """What one rank knows. It pickles."""

    # With the field "weights".
    fields: dict[str, str]
    # If there are any, no other engine shares the chunks.
    doubts: tuple[str, ...]
    # Tells this run from any other.
    instance: str
    place: Place
    # The groups by heads and rows, or none if they cannot be cut another way; and as opaque pages.
    described: tuple[DescribedGroup, ...]
    pages: tuple[Group, ...]

    @property
    def shapes(self) -> list[_Shape]:
        return [_Shape(group) for group in range(len(self.described))]


def has_stock_backends(runner: Any) -> bool:
    return set(_backends(runner)) <= _STOCK_BACKENDS


def describe_rank(
    scheduler: Any, arguments: Mapping[str, Any], settings: Settings, pools: Sequence[Pool], geometry: Geometry
) -> Description:
    """Takes the arguments as SGLang has resolved them."""
    runner, config, ranks = scheduler.tp_worker.model_runner, scheduler.model_config, arguments["tp_size"]
    is_quantised = bool(config.quantization) or pools[0].tensors[0].element_size() == 1
    is_exact = bool(arguments["enable_deterministic_inference"])
    conditions = {Verdict.MEDIA: config.is_multimodal, Verdict.QUANTISED: is_quantised or is_exact}
    conditions[Verdict.ROUNDING] = is_exact
    started_ns = engine_start_ns()
    fields, unprovable = engine_factors(scheduler.server_args, {v for v in conditions if conditions[v]}, started_ns)
    doubts = [f"it cannot compare {name} with theirs" for name in unprovable]
    try:
        fields["weights"] = settings.weights or fingerprint_weights(arguments, config, runner.model, started_ns)
        fields |= _model_fields(config, runner.model)
    except (UnprovableError, OSError, TypeError) as cause:
        doubts.append(str(cause))
    if settings.weights:
        # Only its name tells it from another model, and a URL may have a password in it.
        fields["source"] = digest((config.model_path.rstrip("/"), config.revision))
    # They differ in more than rounding: only some let an image's tokens see each other, for one.
    fields["backends"] = spell(_backends(runner), is_choice=True)
    fields["chunk_tokens"] = str(geometry.chunk_tokens)
    fields["layers"] = digest([(pool.component, pool.layers, pool.form) for pool in pools])
    is_bound = is_quantised or is_exact or arguments["load_format"] in BY_RANK_LOADERS or not has_stock_backends(runner)
    described = None if is_bound else _described(runner.model, pools, geometry, ranks)
    if not described:
        logger.info("Telpher shares only with engines of this tensor-parallel size, page size and hardware")
        orders = [[(tensor.shape[1:], tensor.stride()[1:]) for tensor in pool.tensors] for pool in pools]
        fields |= {"hardware": hardware(pools[0].tensors[0].device), "pages": digest(orders)}
        fields["expert_parallel_size"] = spell(arguments["ep_size"])
        if arguments["load_format"] == "dummy":
            fields["dummy_weights"] = "True"
    pages = tuple(
        Group([*map(page_bytes, pool.tensors)], shape.kept_blocks, ranks > 1 and pool.form.startswith("latent"))
        for pool, shape in zip(pools, geometry.groups, strict=True)
    )
    return Description(fields, tuple(doubts), secrets.token_hex(16), Place.here(settings), described or (), pages)


def build_identity(config: Any, cache_type: torch.dtype, ranks: Sequence[Description]) -> Identity:
    """Every rank gets the same from the same descriptions."""
    fields = agreed_fields([rank.fields for rank in ranks])
    doubts = (doubt for rank in ranks for doubt in rank.doubts)
    weights = unless_in_doubt(fields.pop("weights", ""), doubts, ranks[0].instance)
    if any((rank.described, rank.pages) != (ranks[0].described, ranks[0].pages) for rank in ranks):
        raise ValueError("Telpher does not support ranks whose pages or chunk_tokens differ")
    return Identity(
        model=config.hf_config.architectures[0],
        label=config.model_path,
        weights=weights,
        data_type=f"{config.dtype} {cache_type}",
        ranks=len(ranks),
        groups=ranks[0].described or ranks[0].pages,
        extra=fields,
    )


def _backends(runner: Any) -> tuple[str, str]:
    return runner.prefill_attention_backend_str, runner.decode_attention_backend_str


def _model_fields(config: Any, model: torch.nn.Module) -> dict[str, str]:
    whole, text = (without_origin(part.to_dict()) for part in (config.hf_config, config.hf_text_config))
    # SGLang writes its limit into the configuration, where few models read it.
    for part in whole, text, *filter(lambda part: isinstance(part, dict), whole.values()):
        part.pop("context_len", None)
    fields = dict(field for key, value in whole.items() for field in spell_table(f"config.{key}", value))
    fields |= {name: importlib.metadata.version(name) for name in ("sglang", "transformers")}
    fields["text_config"] = digest(text)
    fields["implementation"] = f"{type(model).__module__}.{type(model).__qualname__}"
    fields["quantization"] = spell(config.quantization, is_choice=True)
    if has_long_rope(whole) or _names_the_length(model):
        fields["context_length"] = str(config.context_len)
    return fields


def _names_the_length(model: torch.nn.Module) -> bool:
    files = {inspect.getmodule(type(module)) for module in model.modules() if ".models." in type(module).__module__}
    return not files or any(file is None or re.search(r"\bcontext_len\b", inspect.getsource(file)) for file in files)


def _described(
    model: torch.nn.Module, pools: Sequence[Pool], geometry: Geometry, ranks: int
) -> tuple[DescribedGroup, ...] | None:
    """Returns None unless every number of ranks is known to cut the same heads alike."""
    heads, groups = _heads_by_layer(model, ranks), []
    for pool, shape in zip(pools, geometry.groups, strict=True):
        if shape.is_state or len({tensor.shape[1:] for tensor in pool.tensors}) > 1:
            return None
        _, own, tokens, elements = pool.tensors[0].shape
        if own > 1 and tokens < _LEAST_PAGE_TOKENS_BY_HEADS:
            return None
        totals = {1} if pool.form.startswith("latent") else {heads.get(layer) for layer in pool.layers}
        if len(totals) > 1 or not (total := totals.pop()) or own != max(1, total // ranks):
            return None
        row_bytes, rows = elements * pool.tensors[0].element_size(), shape.kept_blocks * shape.block_tokens
        groups.append(DescribedGroup(layers=pool.layers, heads=total, row_bytes=row_bytes, chunk_rows=rows))
    return tuple(groups)


def _heads_by_layer(model: torch.nn.Module, ranks: int) -> dict[int, int]:
    """SGLang's own projection gives each rank its run of heads."""
    heads: dict[int, int] = {}
    for owner in model.modules():
        layers = [child for child in owner.children() if type(child) is RadixAttention]
        projections = [part for part in owner.modules() if isinstance(part, QKVParallelLinear)] if layers else []
        if len(projections) == 1 and type(projections[0]) is QKVParallelLinear:
            [projection] = projections
            is_cut_by_rank = projection.num_kv_heads * ranks == (
                projection.total_num_kv_heads * projection.num_kv_head_replicas
            )
            if is_cut_by_rank and not projection.use_presharded_weights:
                heads |= {layer.layer_id: projection.total_num_kv_heads for layer in layers}
    return heads
