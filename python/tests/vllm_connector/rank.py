"""One worker: vLLM's own tensors and its GPU runner's calls to the connector, around a model that checks its pages.

A page is made from every token up to its end, so a wrong, stale or misplaced byte fails the step that reads it.
"""

import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec, group_kernel_blocks
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache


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


class Rank:
    has_drafter = False

    def __init__(self, config, cache, number, kernel_block=None):
        self._cache, self._number = cache, number
        self.model = self.make_model(config)
        adapters = SimpleNamespace(_load_adapter=lambda adapter: None)
        self.model_runner = SimpleNamespace(on_target_weights_replaced=lambda: None, lora_manager=adapters)
        kernel_blocks = kernel_block and [kernel_block] * len(cache.kv_cache_groups)
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self._layers = allocate_kv_cache(cache, torch.device("cpu"), layout, kernel_blocks)
        with set_current_vllm_config(config):
            self._connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self._connector),
            mock.patch("telpher.vllm._connector.get_tensor_model_parallel_rank", return_value=number),
        ):
            self._driver = ActiveKVConnector(config, self._layers)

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

    def execute(self, step, works, output):
        if not works:
            return self._driver.no_forward(step)
        self._driver.pre_forward(step)
        for copy in step.kv_cache_block_copies or ():
            raise AssertionError(f"this model cannot make {copy}")
        for work in works:
            for group in range(len(self._cache.kv_cache_groups)):
                self._compute(work, group)
        # With a drafter, vLLM asks for results first.
        output.kv_connector_output = self._driver.post_forward(step.finished_req_ids, defer_finalize=self.has_drafter)
        if self.has_drafter:
            self._driver.finalize_step()
        if take := self._driver.transfer_results_taker():
            take(output)
        return output

    def _compute(self, work, group):
        for name, spec in self._cache.kv_cache_groups[group].kv_cache_specs.items():
            pages = group_kernel_blocks(self._layers[name], self._cache.num_blocks).view(torch.uint8)
            size, table, end = spec.block_size, work.tables[group], len(work.tokens)
            reads = range(work.reads_from[group] // size, work.start // size)
            writes = range(work.start // size, (end - 1) // size + 1)
            if isinstance(spec, MambaSpec):
                reads, writes = reads[-1:], writes[-1:]
            for position in reads:
                page = pages[table[position]]
                wanted = self._page(work, name, spec, (position + 1) * size, page)
                assert torch.equal(page, wanted), f"rank {self._number} read wrong bytes in block {position} of {name}"
            for position in writes:
                page = pages[table[position]]
                page.copy_(self._page(work, name, spec, (position + 1) * size, page))

    def _page(self, work, name, spec, end, like):
        rank = 0 if isinstance(spec, MLAAttentionSpec) else self._number
        data = random.Random(repr((work.tokens[:end], work.flavour, name, rank))).randbytes(like.numel())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(like.shape)
