"""Tells a router, through vLLM's KV events, which blocks this engine can load."""

from collections import OrderedDict
from collections.abc import Sequence

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import ExternalBlockHash, maybe_convert_block_hash, to_event_extra_keys

from .. import EventKind
from ..connector.finder import Finder
from ..connector.geometry import Geometry
from ..connector.progress import Source
from ..connector.split import HostEvents

# Beyond this, the oldest chunks are withdrawn from the router, though they stay in the cache.
_MAX_ANNOUNCED_CHUNKS = 1 << 18


class Announcer:
    """Describes chunks as vLLM describes its own blocks, tokens included: llm-d's router drops events without them."""

    def __init__(self, subscription: HostEvents, finder: Finder, geometry: Geometry, manager: KVCacheManager) -> None:
        self._subscription = subscription
        self._finder = finder
        self._geometry = geometry
        self._manager = manager
        self._announced: OrderedDict[tuple[bytes, int], list[ExternalBlockHash]] = OrderedDict()
        self._events: list[KVCacheEvent] = []

    def announce(self, sources: Sequence[Source]) -> None:
        """Takes the chunks of a job that has just ended, parents first."""
        self._follow_evictions()
        groups, tenant = self._geometry.groups, sources[0].progress.chain.tenant
        # A router cannot chain blocks that have gaps between them.
        whole = {n for n, shape in enumerate(groups) if shape.kept_blocks == shape.chunk_blocks and not shape.is_state}
        for group in sorted(whole):
            # Nor can it tell that a short chunk serves only requests that have all of it.
            own = (source for source in sources if source.chunk.group == group and not source.chunk.rows)
            news = [source for source in own if (source.chunk.key, group) not in self._announced]
            # A chunk that was evicted before its job's end was reported would never be withdrawn.
            present = self._finder.present([source.chunk.key for source in news], tenant, group)
            for source in news:
                if source.chunk.key in present and (source.chunk.key, group) not in self._announced:
                    self._events.append(event := self._stored(source))
                    self._announced[source.chunk.key, group] = event.block_hashes
        while len(self._announced) > _MAX_ANNOUNCED_CHUNKS:
            self._withdraw(*next(iter(self._announced)))

    def take(self) -> list[KVCacheEvent]:
        self._follow_evictions()
        events, self._events = self._events, []
        return events

    def withdraw_all(self) -> None:
        for key, group in list(self._announced):
            self._withdraw(key, group)

    def _follow_evictions(self) -> None:
        for event in self._subscription.poll():
            if event.kind == EventKind.EVICTED:
                self._withdraw(event.key, event.group)
            elif event.kind == EventKind.LOST:
                self.withdraw_all()

    def _withdraw(self, key: bytes, group: int) -> None:
        if hashes := self._announced.pop((key, group), None):
            self._events.append(BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=group))

    def _stored(self, source: Source) -> BlockStored:
        request, group, pool = source.request, source.chunk.group, self._manager.block_pool
        size = self._geometry.groups[group].block_tokens
        start = source.number * self._geometry.chunk_tokens
        ends = range(start + size, start + self._geometry.chunk_tokens + 1, size)

        def hash_at(end: int) -> ExternalBlockHash:
            return maybe_convert_block_hash(request.block_hashes[end // pool.hash_block_size - 1])

        extras, media = [], 0
        for end in ends:
            extra, media = pool.generate_event_extra_keys(request, end - size, end, media)
            extras.append(extra)
        lookahead = [list(pool.get_lookahead_token_ids(request, end)) for end in ends]
        kind, window = self._manager.kv_cache_event_metadata[group]
        return BlockStored(
            block_hashes=[hash_at(end) for end in ends],
            parent_block_hash=hash_at(start) if start else None,
            token_ids=list(request.all_token_ids[start : ends[-1]]),
            block_size=size,
            lora_id=request.lora_request.adapter_id if request.lora_request else None,
            lora_name=request.lora_request.name if request.lora_request else None,
            medium=MEDIUM_CPU,
            extra_keys=to_event_extra_keys(extras),
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=lookahead if pool.num_hash_lookahead_tokens else None,
        )
