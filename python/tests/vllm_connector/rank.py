"""One worker: vLLM's own tensors and its GPU runner's calls to the connector, around a model that checks its pages.

A page is made from every token up to its end, so a wrong, stale or misplaced byte fails the step that reads it.
A step that may read a failed load makes garbage instead, as a real model would, and vLLM must never pass that on.
"""

import random
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.forward_context import set_forward_context
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec, group_kernel_blocks
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from telpher.vllm._versions import release

GARBAGE = 13
IS_035 = release() == "0.35.0"


@dataclass
class Work:
    """What one request computes in a step: the tokens from start on."""

    tokens: list[int]
    start: int
    tables: tuple[list[int], ...]
    # For each group, the first token that this step reads.
    reads_from: list[int]
    # Whatever else the pages depend on.
    flavour: str
    # For some groups, where the step saves a state on its way, and in which block.
    detached: dict[int, tuple[int, int]]
    is_garbage: bool = False


class Rank:
    has_drafter = False
    # A step that is one graph calls no hook, and vLLM makes no context for it.
    is_one_graph = False
    # Layers that are known to call no hook, and those that should but do not.
    unhooked = ()
    silent = ()

    def __init__(self, config, cache, number, kernel_block=None):
        self._config, self._cache, self._number = config, cache, number
        groups = enumerate(cache.kv_cache_groups)
        self._order = sorted((name, number) for number, group in groups for name in group.kv_cache_specs)
        self.model = self.make_model(config)
        adapters = SimpleNamespace(_load_adapter=lambda adapter: None)
        self.model_runner = SimpleNamespace(on_target_weights_replaced=lambda: None, lora_manager=adapters)
        kernel_blocks = kernel_block and [kernel_block] * len(cache.kv_cache_groups)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self._layers = allocate_kv_cache(cache, torch.device("cpu"), layout, kernel_blocks)
        with set_current_vllm_config(config):
            self._connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        hooked = [name for name, _ in self._order if name not in self.unhooked]
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self._connector),
            mock.patch("telpher.vllm._connector.hooked_layers", return_value=hooked),
        ):
            self._driver = ActiveKVConnector(config, *[self._layers] if IS_035 else [cache, self._layers, None])

    def make_model(self, config):
        return torch.nn.Linear(256, 256).requires_grad_(False)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def call(self, method):
        return getattr(self._connector, method)()

    def run(self, method, arguments):
        return method(self, *arguments)

    def sleep(self, level=1):
        pass

    def wake_up(self, tags=None):
        pass

    def synchronize_device(self):
        pass

    def execute_model(self, step, works, output):
        if not IS_035:
            self._driver.handle_preemptions(step)
        if not works:
            return self._driver.no_forward(step)
        for copy in step.kv_cache_block_copies or ():
            raise AssertionError(f"this model cannot make {copy}")
        for block in step.new_block_ids_to_zero or ():
            for name in self._layers:
                self._pages(name)[block].zero_()
        with nullcontext() if self.is_one_graph else set_forward_context({}, self._config):
            self._driver.pre_forward(step)
            for name, group in self._order:
                if not self.is_one_graph and name not in (*self.unhooked, *self.silent):
                    self._connector.wait_for_layer_load(name)
                for work in works:
                    self._compute(work, name, group, step.has_sync_kv_loads)
        self._driver.finish_forward()
        for work, tokens in zip(works, output.sampled_token_ids, strict=True):
            tokens[:] = [GARBAGE if work.is_garbage else token for token in tokens]
        # With a drafter, vLLM asks for results first.
        output.kv_connector_output = self._driver.post_forward(step.finished_req_ids, defer_finalize=self.has_drafter)
        if self.has_drafter:
            self._driver.finalize_step()
        if take := self._driver.transfer_results_taker():
            take(output)
        return output

    def _pages(self, name):
        return group_kernel_blocks(self._layers[name], self._cache.num_blocks).view(torch.uint8)

    def _compute(self, work, name, group, may_fail):
        spec, pages = self._cache.kv_cache_groups[group].kv_cache_specs[name], self._pages(name)
        size, table, end = spec.block_size * self._context_ranks(spec), work.tables[group], len(work.tokens)
        reads = range(work.reads_from[group] // size, work.start // size)
        writes = range(work.start // size, (end - 1) // size + 1)
        if isinstance(spec, MambaSpec):
            reads, writes = reads[-1:], writes[-1:]
        for position in reads:
            page = pages[table[position]]
            if not torch.equal(page, self._page(work, name, spec, (position + 1) * size, page)):
                assert may_fail, f"rank {self._number} read wrong bytes in block {position} of {name}"
                work.is_garbage = True
        for position in writes:
            page = pages[table[position]]
            page.copy_(self._page(work, name, spec, (position + 1) * size, page) ^ int(work.is_garbage))
        if group in work.detached:
            offset, block = work.detached[group]
            pages[block].copy_(self._page(work, name, spec, work.start + offset, pages[block]))

    def _context_ranks(self, spec):
        return self._config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1

    def _page(self, work, name, spec, end, like):
        rank = self._number % self._config.parallel_config.tensor_parallel_size
        if isinstance(spec, MLAAttentionSpec):
            rank %= self._context_ranks(spec)
        data = random.Random(repr((work.tokens[:end], work.flavour, name, rank))).randbytes(like.numel())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(like.shape)
