"""What an engine of one shape has stored hits in another, wherever that is right. The model checks every row."""

import pytest
import torch
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.kv_cache_layout import KVCacheLayout

from .engine import prompt
from .late import make_late
from .layers import FULL, LATENT, LOCAL, LONG_WINDOW, SHORT_WINDOW
from .rows import as_rows

CPU = "cpu_attn.CPUAttentionBackendImpl"
TRITON = "triton_attn.TritonAttentionImpl"
FP8 = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
SCALED = {"dtype": torch.uint8, "kv_quant_mode": KVQuantMode.INT8_PER_TOKEN_HEAD, "state_content_bytes": 40}


@pytest.fixture
def ask(start):
    def ask(*arguments, layout="LBHNC", kernel_block=None, **options):
        engine = start(**as_rows(*arguments, **options), layout=layout, kernel_block=kernel_block)
        hit = engine.ask(prompt(200))
        assert engine.counts["failed_loads"] == engine.counts["failed_stores"] == 0
        return hit

    return ask


@pytest.mark.parametrize("heads", [4, 2, 1])
def test_other_numbers_of_ranks(ask, heads):
    assert [ask(ranks, heads) for ranks in (2, 1, 4)] == [0, 192, 192]


def test_other_layouts(ask):
    assert ask(2) == 0
    assert {ask(layout=layout) for layout in KVCacheLayout.__members__} == {192}


def test_other_blocks_and_back_ends(ask):
    assert ask(block=64, layout="LBNHC") == 0
    assert ask(2, block=32, backend=TRITON) == ask(block=32, layout="LBNHC", kernel_block=8) == 192
    assert ask(spec={"page_size_padded": 5120}) == 192


@pytest.mark.parametrize("layers", [(LATENT, LATENT), (FULL, SHORT_WINDOW), (FULL, LONG_WINDOW), (FULL, LOCAL)])
def test_other_kinds_of_attention(ask, layers):
    assert [ask(ranks, layers=layers) for ranks in (2, 1)] == [0, 192]


@pytest.mark.parametrize("spec", [FP8, SCALED], ids=["fp8", "scales in rows"])
def test_a_quantised_cache_is_bound_to_its_back_end(ask, spec):
    assert [ask(ranks, spec=spec, backend=TRITON) for ranks in (2, 1)] == [0, 192]
    assert ask(spec=spec) == 0


def test_a_back_end_that_reorders_blocks_is_bound_to_their_size(ask):
    assert [ask(2, backend=CPU), ask(1, backend=CPU), ask(1, backend=CPU, block=32), ask(1)] == [0, 192, 0, 0]


def test_a_model_that_cuts_its_own_heads_is_bound_to_its_ranks(ask):
    assert [ask(2, is_cut_alike=False), ask(1, is_cut_alike=False), ask(2)] == [0, 0, 0]
    assert ask(2, is_cut_alike=False, block=32) == 192


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "unread.UnreadImpl"},
        {"spec": {"num_head_slots": 2}},
        {"spec": {"kv_quant_mode": KVQuantMode.NVFP4}},
        {"spec": {"state_content_bytes": 80}},
        {"kernel_block": 8},
    ],
    ids=str,
)
def test_what_is_not_known_as_rows_hits_only_in_its_own_shape(ask, options):
    assert [ask(2, **options), ask(1, **options), ask(2, **options)] == [0, 0, 192]


def test_batch_invariant_mode_is_strict(ask, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert [ask(2), ask(1), ask(1, block=32), ask(1, layout="LBNHC"), ask(1)] == [0, 0, 0, 0, 192]


@pytest.mark.parametrize("way", ["within", "joining"])
def test_a_load_by_layer_from_another_shape(start, force, way):
    start(**as_rows(2)).ask(prompt(200))
    force(way)
    engine = start(**as_rows(1, block=32))
    if way == "joining":
        # A load that ends before its request's step would count as one that came before.
        make_late(engine.ranks[0])
    assert engine.ask(prompt(200)) == 192
    assert engine.counts["loads_within_step"] + engine.counts["loads_joining_step"] == 1
