"""Picks the chunks that a step, or the end of a request, makes final."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput

from ..connector.progress import Progress, Source, Tables
from ._tables import has_state, tables_of


def finished_by(
    step: SchedulerOutput, requests: dict[str, Progress], config: VllmConfig, manager: KVCacheManager
) -> Iterator[Source]:
    for request_id, tokens in step.num_scheduled_tokens.items():
        if progress := requests.get(request_id):
            progress.has_run, final = True, _final_tokens(progress, tokens, config)
            if final // progress.geometry.chunk_tokens > progress.next_chunk:
                yield from _whole_chunks(progress, final, manager)
            if not progress.has_ended_prompt and final >= min(progress.prompt_end, progress.limits.store_tokens):
                yield from _prompts_end(progress, manager)
    pool = manager.block_pool
    offered = step.kv_connector_block_state.boundary_state_offloads if step.kv_connector_block_state else {}
    for request_id, states in offered.items():
        if progress := requests.get(request_id):
            progress.chain.extend()
            final = _final_tokens(progress, step.num_scheduled_tokens.get(request_id, 0), config)
            for group, block, tokens in states:
                is_there = tokens <= final and has_state(pool, block, progress.request, tokens)
                if is_there and (source := progress.state_to_store(group, block, tokens)):
                    yield source


def left_by(progress: Progress, config: VllmConfig, manager: KVCacheManager) -> list[Source]:
    """Returns what a finished request has beyond its stored chunks, up to its last whole block."""
    request = progress.request
    final = min(_final_tokens(progress, -request.num_in_flight_tokens, config), request.num_tokens - 1)
    if not progress.has_run or (progress.has_ended_prompt and _ends_early(progress)):
        return []
    return [*_whole_chunks(progress, final, manager), *_whole_blocks(progress, final, manager)]


def blocks_to_zero(
    step: SchedulerOutput, requests: dict[str, Progress], manager: KVCacheManager
) -> Iterator[tuple[int, int]]:
    """Yields the groups and blocks that this step begins, and that will be stored with their unwritten bytes."""
    for request_id, tokens in step.num_scheduled_tokens.items():
        # With a second token to generate, a step would write to the block under its store.
        if (progress := requests.get(request_id)) and progress.is_prefill and progress.request.max_tokens == 1:
            start = progress.request.num_computed_tokens
            for group, position in progress.shorts.open_blocks(_handed_end(progress)):
                first = position * progress.geometry.groups[group].block_tokens
                if start <= first < start + tokens and progress.shorts.moves_whole_blocks(group):
                    progress.zeroed.add(group)
                    yield group, manager.get_blocks(request_id).blocks[group][position].block_id


def _tables(progress: Progress, manager: KVCacheManager) -> Tables:
    return tables_of(manager.get_blocks(progress.request.request_id))


def _whole_chunks(progress: Progress, final: int, manager: KVCacheManager) -> list[Source]:
    progress.chain.extend()
    end_chunk = max(progress.next_chunk, final // progress.geometry.chunk_tokens)
    sources = list(progress.to_store(end_chunk, _tables(progress, manager)))
    progress.next_chunk = end_chunk
    return sources


def _whole_blocks(progress: Progress, final: int, manager: KVCacheManager) -> list[Source]:
    end = final - final % progress.geometry.aligned_tokens
    return progress.short_to_store(end, _tables(progress, manager), False) or []


def _prompts_end(progress: Progress, manager: KVCacheManager) -> Iterator[Source]:
    """Takes the short chunks that are known with the prompt, so that they share its check of the weights."""
    progress.has_ended_prompt = True
    progress.chain.extend()
    geometry, final = progress.geometry, min(progress.prompt_end, progress.limits.store_tokens)
    if progress.is_prefill and progress.shorts.are_possible:
        tables = _tables(progress, manager)
        for end in (
            _handed_end(progress),
            *(final - final % n for n in (geometry.aligned_tokens, geometry.chunk_tokens)),
        ):
            if (sources := progress.short_to_store(end, tables, True)) is not None:
                progress.handed_end = end
                yield from sources
                break
    if _ends_early(progress):
        yield from _whole_blocks(progress, final, manager)


def _ends_early(progress: Progress) -> bool:
    """Says whether nothing after the prompt will be stored."""
    return bool(progress.request.max_tokens == 1 or progress.limits.store_tokens <= progress.prompt_end)


def _handed_end(progress: Progress) -> int:
    """A decode engine computes the prompt's last token again. That one is stored only if it shares a block."""
    length, step = progress.request.num_prompt_tokens, progress.geometry.aligned_tokens
    if progress.limits.store_tokens < length or not progress.shorts.are_possible:
        return min(progress.prompt_end, progress.limits.store_tokens) // step * step
    return min(progress.prompt_end, length - ((length - 1) % step == 0))


def _final_tokens(progress: Progress, scheduled: int, config: VllmConfig) -> int:
    """Leaves out draft tokens and the placeholders of async scheduling, neither of which num_tokens counts."""
    request = progress.request
    computed = request.num_computed_tokens + scheduled - config.num_reprefillable_tokens
    return max(0, int(min(computed, progress.chain.known_tokens(), progress.limits.store_tokens)))
