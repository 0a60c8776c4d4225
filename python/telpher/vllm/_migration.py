"""Finds what the first release stored, under the identity and keys that it gave this very engine.

A request that hits further there is loaded from there. Today's identity then lacks those chunks, so they are stored.
That release knew no tenants: its chunks are nobody's, and their copies are the request's tenant's.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.config.utils import normalize_value
from vllm.v1.kv_cache_interface import KVCacheConfig

from .. import NO_TENANT, Cache, Chunk, Identity, IdentityStats, Job, Match, Miss, Tier, Worker
from ..connector.finder import Finder, Found
from ..connector.geometry import Geometry
from ..connector.offers import Offer
from ..connector.progress import Progress, Source
from ..connector.searches import Searches
from ..connector.split import HostView, Seat
from ..connector.survey import amount
from ._identity import Description, describe_layout
from ._keys import KeyChain
from ._layout import Pages
from ._log import logger
from ._sources import model_configs

_VLLM = "0.35."


def released_identity(
    config: VllmConfig, cache: KVCacheConfig, layers: Mapping[str, torch.Tensor], own: Description
) -> Identity | None:
    """Is for workers. Returns None if that release refused such an engine, or overlooked a setting that it has."""
    parallel = config.parallel_config
    overlooked = [name for name in own.departures if not name.startswith("attention_config.")]
    was_refused = parallel.pipeline_parallel_size > 1 or parallel.distributed_executor_backend == "external_launcher"
    cuts_experts = config.model_config.is_moe and (parallel.data_parallel_size > 1 or parallel.enable_expert_parallel)
    if own.doubts or overlooked or was_refused or (cuts_experts and own.is_quantised_by_shard):
        return None
    return Identity(
        model=config.model_config.model,
        weights=own.weights,
        data_type=f"{config.model_config.dtype} {config.cache_config.cache_dtype}",
        ranks=parallel.tensor_parallel_size,
        groups=own.pages,
        extra={
            "vllm": vllm.__version__,
            "chunk_tokens": own.fields["chunk_tokens"],
            "hardware": own.hardware,
            "model": _digest([_describe_model(model) for model in model_configs(config)]),
            "attention": _digest(config.attention_config),
            "batch_invariant": str(vllm.envs.VLLM_BATCH_INVARIANT),
            "layout": _digest(describe_layout(config, cache, layers)),
        },
    )


def _describe_model(model: ModelConfig) -> object:
    media = model.multimodal_config
    return model.compile_factors(), media and (
        media.mm_processor_kwargs,
        media.media_io_kwargs,
        media.video_pruning_rate,
        media.video_pruning_method,
        media.mm_encoder_attn_dtype,
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(normalize_value(value)).encode()).hexdigest()


class OldLoader:
    """A worker's half, which opens nothing before its first load."""

    def __init__(self, identity: Identity | None, pages: Pages) -> None:
        self.identity = identity
        self._pages = pages
        self._worker: Worker | None = None

    def load(self, cache: Cache, rank: int, chunks: list[Chunk], **options: Any) -> Job:
        assert self.identity is not None
        tensors, layers = self._pages
        self._worker = self._worker or cache.namespace(self.identity).attach(*tensors, rank=rank, layers=layers)
        return self._worker.load(chunks, **options)

    def detach(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


class _Unobtrusive(HostView):
    def lookup(self, keys: Sequence[bytes], groups: Sequence[int], **options: Any) -> Match:
        """A request has been counted already, and old chunks should be the first to go."""
        return super().lookup(keys, groups, **options | {"peek": True})


class Migration:
    """The scheduler's half. It does nothing unless the cache may have such chunks."""

    def __init__(
        self, cache: Cache, identity: Identity | None, geometry: Geometry, first_needed: Sequence[Callable[[int], int]]
    ) -> None:
        self._cache = cache
        self._identity = identity
        self._geometry = geometry
        self._first_needed = first_needed
        self._old: tuple[Finder, Searches] | None = None
        self._chains: dict[str, KeyChain] = {}
        self._found: dict[str, Found] = {}

    def consider(self, listed: Sequence[IdentityStats]) -> None:
        """Takes what this host holds. It may be called from any thread, once."""
        if (identity := self._identity) is None:
            return
        # That release wrote no records, but an earlier migration has.
        old = [entry for entry in listed if entry.chunks and (not entry.fields or "extra.layout" in entry.fields)]
        old = [entry for entry in old if identity.model.startswith(entry.label)]
        tiers = (self._cache.tier_stats(tier) for tier in (Tier.PEER, Tier.SHARED, Tier.S3))
        is_unknown = vllm.__version__.startswith(_VLLM) and any(tier.enabled for tier in tiers)
        if not (old or is_unknown):
            return
        view = _Unobtrusive(self._cache, [Seat(identity, 0, 0, 0, {n: n for n in range(len(identity.groups))})])
        if own := next((entry for entry in old if entry.digest[:16] == view.digest[:16]), None):
            logger.info("Telpher also has %s from its first release, which it moves as they hit", amount(own))
        if own or is_unknown:
            finder = Finder(view, identity, self._geometry, self._first_needed)
            self._old = finder, Searches(finder)

    def improve(self, progress: Progress, offer: Offer, most: int, speed: float | None, anywhere: bool) -> Offer | None:
        """Returns the better offer, or None while other hosts have yet to answer."""
        size, request_id = self._geometry.chunk_tokens, progress.request.request_id
        limit = min(self._geometry.longest_hit(most), len(progress.chain.keys) * size)
        # An erasure of a tenant's copies cannot reach the originals, which must not bring them back.
        if self._old is None or offer.hit.available >= limit or offer.found.miss is Miss.FORGOTTEN:
            return offer
        finder, searches = self._old
        keys, earlier = self._keys(progress), self._found.get(request_id)
        if anywhere and not earlier:
            found = searches.find(request_id, keys, NO_TENANT)
        else:
            found = finder.find_again(keys, NO_TENANT, earlier)
        if found is None:
            # Today's identity is not searched for a second time.
            progress.hit, progress.found = offer.hit, offer.found
            return None
        self._found[request_id] = found
        allowed = found.without(progress.limits.barred_tiers)
        hit = finder.choose(allowed, offer.hit.start, limit, speed)
        return offer._replace(hit=replace(hit, is_old=True), offered=allowed) if hit.end > offer.hit.end else offer

    def _keys(self, progress: Progress) -> list[bytes]:
        """That release had an adapter's name and path in every key."""
        chain, request = progress.chain, progress.request
        if request.lora_request:
            assert isinstance(chain, KeyChain)
            if (kept := self._chains.get(request.request_id)) is None:
                kept = self._chains[request.request_id] = chain.with_adapters_name()
            (chain := kept).extend()
        return chain.keys

    def redirect(self, progress: Progress, sources: Sequence[Source]) -> tuple[list[Source], list[Match]]:
        """Gives a load its old keys, and holds their chunks."""
        assert self._old is not None
        keys = self._keys(progress)
        old = [source._replace(chunk=replace(source.chunk, key=keys[source.number])) for source in sources]
        return old, self._old[0].hold([source.chunk for source in old], NO_TENANT)

    def end_step(self) -> None:
        if self._old:
            self._old[1].end_step()

    def forget(self, request_id: str) -> None:
        if self._old:
            self._old[1].forget(request_id)
            self._chains.pop(request_id, None)
            self._found.pop(request_id, None)

    def close(self) -> None:
        if self._old:
            self._old[1].close()
