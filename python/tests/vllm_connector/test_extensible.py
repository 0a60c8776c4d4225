"""On a GPU, vLLM by default reserves addresses for more blocks than it then backs, and registers views of those."""

from copy import deepcopy
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from vllm.v1.worker import extensible_kv_cache

from . import rank
from .engine import plan, prompt
from .layers import FULL, LATENT, MAMBA, SHORT_WINDOW
from .rows import as_rows

GRANULE = 1 << 21


class Reservation:
    """Stands in for the driver's mappings: each view's storage covers only what is backed of its segment."""

    def __init__(self, size, segment_capacities, **_):
        self._memory = bytearray(size)
        self._offsets = list(accumulate(segment_capacities, initial=0))
        self.physical_bytes = 0

    def resize_segments_(self, sizes, zero_new):
        self._sizes = sizes

    def segment_view(self, index):
        return torch.frombuffer(self._memory, dtype=torch.uint8, offset=self._offsets[index], count=self._sizes[index])


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize("layers", [(FULL, FULL), (LATENT, LATENT), (FULL, SHORT_WINDOW), (FULL, MAMBA, MAMBA)])
def test_an_extensible_cache_shares_chunks_with_a_fixed_one(start, monkeypatch, layers, layout):
    fixed = start(layers=layers, layout=layout)
    fixed.ask(prompt(340))
    extend_caches(monkeypatch, fixed, layers, layout)
    assert start(layers=layers, layout=layout, blocks=100).ask(prompt(340)) == 336


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLHNC", "BLNHC"])
def test_the_default_gpu_engine_shares_chunks_with_another_shape(start, monkeypatch, layout):
    start(**as_rows(2)).ask(prompt(340))
    default = as_rows(block=64) | {"layout": layout}
    extend_caches(monkeypatch, start(**default), default["layers"], layout)
    assert start(**default, blocks=100).ask(prompt(340)) == 320


def extend_caches(monkeypatch, fixed, layers, layout):
    [reserved], _ = plan(deepcopy(fixed.config), layers, layout, 1001)

    def allocate(cache, device, layout, kernel_blocks):
        padded = extensible_kv_cache.pad_kv_cache_segments(reserved, layout, GRANULE)
        extensible = extensible_kv_cache.ExtensibleKVCache(padded, device, layout)
        extensible.commit(cache.num_blocks)
        return extensible.committed_views(replace(padded, num_blocks=cache.num_blocks), layout, kernel_blocks)

    monkeypatch.setattr(extensible_kv_cache, "ExtensibleTensor", Reservation)
    monkeypatch.setattr(rank, "allocate_kv_cache", allocate)
