"""Picks the chunks that a step makes final."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput

from ._progress import Progress, Source


def finished_by(
    step: SchedulerOutput, requests: dict[str, Progress], config: VllmConfig, manager: KVCacheManager
) -> Iterator[Source]:
    for request_id, tokens in step.num_scheduled_tokens.items():
        if progress := requests.get(request_id):
            end_chunk = _final_tokens(progress, tokens, config) // progress.geometry.chunk_tokens
            if end_chunk > progress.next_chunk:
                progress.chain.extend()
                yield from progress.to_store(end_chunk, manager.get_blocks(request_id).blocks)
                progress.next_chunk = end_chunk
    pool = manager.block_pool
    offered = step.kv_connector_block_state.boundary_state_offloads if step.kv_connector_block_state else {}
    for request_id, states in offered.items():
        if progress := requests.get(request_id):
            progress.chain.extend()
            final = _final_tokens(progress, step.num_scheduled_tokens.get(request_id, 0), config)
            for group, block, tokens in states:
                if tokens <= final and (source := progress.state_to_store(group, pool.blocks[block], tokens, pool)):
                    yield source


def _final_tokens(progress: Progress, scheduled: int, config: VllmConfig) -> int:
    """Leaves out draft tokens and the placeholders of async scheduling, neither of which num_tokens counts."""
    request = progress.request
    computed = request.num_computed_tokens + scheduled - config.num_reprefillable_tokens
    return int(min(computed, request.num_tokens - config.num_hash_lookahead_tokens, progress.limits.store_tokens))
