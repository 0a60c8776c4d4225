"""Reads, pins and extends SGLang's radix tree. Every rank's tree has the same shape, as long as all do the same."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.components import ExternalLinkerLoadPhase, LinkerTransferPhase

from .. import Chunk
from ..connector.progress import Source, Tables
from ._pools import Pool


class Branch:
    """The nodes from the root to the end of a request. It is good until the tree changes."""

    def __init__(self, tree: Any, pools: Sequence[Pool], node: Any) -> None:
        self._tree = tree
        self._pools = pools
        [self._nodes] = tree.tree_core.collect_path_info([node])
        self.end = int(self._nodes[-1].path_end) if self._nodes else 0

    def positions(self, group: int, wanted: range) -> range | None:
        """Stands in for Tables: the ids are on the GPU, and only a later step can have them without waiting."""
        size = self._pools[group].group.block_tokens
        found = sum(len(some) for _, some, _ in self._values(group, wanted.start * size, wanted.stop * size))
        return wanted if found == len(wanted) * self._pools[group].block_slots else None

    def _values(self, group: int, start: int, end: int) -> list[tuple[Any, range, torch.Tensor]]:
        """Returns the nodes that have slots for those tokens, each with the wanted ones of its slots."""
        pool, found = self._pools[group], []
        for node in self._nodes:
            if node.path_end == end if pool.group.is_state else node.path_start < end and start < node.path_end:
                slots = self._tree.tree_core.get_component_device_value(node.node_id, pool.component)
                if slots is not None and pool.group.is_state:
                    found.append((node.node_id, range(1), slots))
                elif slots is not None and len(slots) == node.path_end - node.path_start:
                    wanted = range(max(0, start - node.path_start), min(end, node.path_end) - node.path_start)
                    found.append((node.node_id, wanted, slots))
        return found

    def pin(self, sources: Sequence[Source]) -> "Pinned":
        """Takes chunks whose blocks are positions."""
        spans: list[list[int]] = []
        for chunk in (source.chunk for source in sources):
            if spans and spans[-1][0] == chunk.group and spans[-1][2] == chunk.blocks[0]:
                spans[-1][2] += len(chunk.blocks)
            else:
                spans.append([chunk.group, chunk.blocks[0], chunk.blocks[-1] + 1])
        nodes, ids = {}, []
        for group, first, stop in spans:
            size, step = self._pools[group].group.block_tokens, self._pools[group].block_slots
            for node, wanted, slots in self._values(group, first * size, stop * size):
                # A lock covers no more of a window than its end, so each node gets its own.
                nodes[node] = True
                ids.append(slots[wanted.start : wanted.stop : step].to(torch.int64) // step)
        return Pinned(self._tree, list(nodes), sources, torch.cat(ids))


class Pinned:
    """Chunks that the tree keeps in place, whose blocks' ids are on their way to the host."""

    def __init__(self, tree: Any, nodes: Sequence[Any], sources: Sequence[Source], ids: torch.Tensor) -> None:
        self._tree = tree
        self._locks = [tree.lock(node) for node in nodes]
        self._sources = sources
        self._ids = ids.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None

    def has_ids(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def chunks(self) -> list[Chunk]:
        if self._copied is not None:
            self._copied.synchronize()
        ids = self._ids.split([len(source.chunk.blocks) for source in self._sources])
        return [replace(source.chunk, blocks=some.tolist()) for source, some in zip(self._sources, ids, strict=True)]

    def release(self) -> None:
        while self._locks:
            self._tree.unlock(self._locks.pop())


def tables_of(pools: Sequence[Pool], transfers: Sequence[Any], end: int) -> Tables:
    """Takes the slots that SGLang has found for a hit, which in every pool are those of its last tokens."""
    ids = [
        (transfer.device_indices[:: pool.block_slots] // pool.block_slots).tolist()
        for pool, transfer in zip(pools, transfers, strict=True)
    ]

    def blocks(group: int, wanted: range) -> Sequence[int] | None:
        first = end // pools[group].group.block_tokens - len(ids[group])
        return ids[group][wanted.start - first : wanted.stop - first] if wanted.start >= first else None

    return blocks


class Graft:
    """Slots for a hit that is loaded before its request runs. They join the tree once they are filled."""

    def __init__(self, tree: Any, request: Any, end: int) -> None:
        self._tree = tree
        self._start, self._end = request.prefix_len, end
        self._key = RadixKey(request.full_untruncated_fill_ids[:end], request.extra_key, cache_salt=request.cache_salt)
        self._stock = tree.lock(request.last_node)
        self.transfers: list[Any] = []

    def allocate(self) -> bool:
        pages = range((self._end - self._start) // self._tree.page_size)
        for component in self._tree.components.values():
            if (transfer := component.build_external_linker_transfer(LinkerTransferPhase.LOAD, None, pages)) is None:
                return False
            self.transfers.append(transfer)
        return True

    def discard(self) -> None:
        for component, transfer in zip(self._tree.components.values(), self.transfers, strict=False):
            component.update_external_linker_load(ExternalLinkerLoadPhase.ABORT, None, None, transfer, self._end)
        self._tree.unlock(self._stock)

    def insert(self) -> None:
        """The tree frees the slots of whatever it has gained in the meantime."""
        tree = self._tree
        slots = dict(zip(tree.components, (transfer.device_indices for transfer in self.transfers), strict=True))
        full, window, state = map(slots.get, (ComponentType.FULL, ComponentType.SWA, ComponentType.MAMBA))
        assert full is not None
        value = torch.cat([tree.path_device_indices(self._stock.node).to(full), full])
        addition = InsertParams(self._key, value, state, prev_prefix_len=self._start, inserted_len=self._end)
        if window is not None:
            tree.token_to_kv_pool_allocator.set_full_to_swa_mapping(full[-len(window) :], window)
            if len(window) < len(full):
                addition.set_evicted_seqlen(ComponentType.SWA, self._end - len(window))
        if tree.insert(addition).mamba_exist and state is not None:
            tree.req_to_token_pool.mamba_allocator.free(state)
        tree.unlock(self._stock)
