"""Every kind of cache comes back after a restart, byte for byte: the engine's model checks each page it reads."""

import pytest
from servers import stats
from vllm.v1.kv_cache_layout import KVCacheLayout

from .engine import answer, prompt
from .layers import FULL, LATENT, LOCAL, LONG_WINDOW, MAMBA, SHORT_WINDOW

PAGE = FULL.spec.page_size_bytes


@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_each_layout(start, layout):
    assert start(layout=layout).ask(prompt(200)) == 0
    assert start(layout=layout, blocks=100).ask(prompt(200)) == 192


def test_layers_that_lie_together_move_as_one_piece(start):
    [group] = start(layout="BLHNC").identity.groups
    assert group.page_bytes == (2 * PAGE,)


def test_blocks_that_the_kernel_splits(start):
    start(kernel_block=8).ask(prompt(200))
    assert start(kernel_block=8).ask(prompt(200)) == 192
    assert start().ask(prompt(200)) == 0


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize(
    "layers",
    [
        pytest.param((FULL, SHORT_WINDOW, SHORT_WINDOW), id="short window"),
        pytest.param((FULL, LONG_WINDOW), id="long window"),
        pytest.param((LONG_WINDOW, LONG_WINDOW), id="only a window"),
        pytest.param((FULL, LOCAL), id="chunked local"),
        pytest.param((FULL, MAMBA, MAMBA), id="mamba"),
    ],
)
def test_hybrid_groups(start, layers, layout):
    start(layers=layers, layout=layout).ask(prompt(340))
    assert start(layers=layers, layout=layout).ask(prompt(340), 30) == 336


def test_a_short_window_stores_only_the_ends_of_chunks(start, server):
    start(layers=(FULL, SHORT_WINDOW)).ask(prompt(65))
    assert stats(server.socket).stored_bytes == (4 + 2) * PAGE


def test_a_short_window_is_stored_while_decoding(start):
    start(layers=(FULL, SHORT_WINDOW)).ask(prompt(10), 130)
    next_turn = prompt(10) + [answer(position) for position in range(10, 140)]
    assert start(layers=(FULL, SHORT_WINDOW)).ask(next_turn) == 128


def test_a_prompt_that_ends_with_a_chunk_recomputes_one_block(start):
    start().ask(prompt(128))
    assert start().ask(prompt(128)) == 112


def test_a_load_starts_where_the_local_cache_ends(start):
    start().ask(prompt(300))
    engine = start()
    engine.ask(prompt(90))
    assert engine.ask(prompt(300)) == 288
    assert engine.counts["loaded_tokens"] == 64 + (288 - 80)


def test_each_rank_gets_its_own_bytes(start):
    start(tensor_parallel_size=2).ask(prompt(200))
    assert start(tensor_parallel_size=2).ask(prompt(200)) == 192


def test_a_hit_needs_every_rank(start):
    lame = start(tensor_parallel_size=2)
    lame.ranks[1].call("unregister_kv_caches")
    lame.ask(prompt(200))
    assert lame.counts["failed_stores"] == 1
    engine = start(tensor_parallel_size=2)
    assert engine.ask(prompt(200)) == 0
    assert engine.counts["failed_loads"] == 0


def test_latent_attention_is_stored_once(start, server):
    start(layers=(LATENT, LATENT), tensor_parallel_size=2).ask(prompt(200))
    assert stats(server.socket).stored_bytes == 12 * 2 * LATENT.spec.page_size_bytes
    assert start(layers=(LATENT, LATENT), tensor_parallel_size=2).ask(prompt(200)) == 192


def test_a_worker_follows_a_sleep(start):
    start().ask(prompt(200))
    engine = start()
    for call in "unregister_kv_caches", "unregister_kv_caches", "restore_kv_caches", "restore_kv_caches":
        engine.ranks[0].call(call)
    engine.introduce()
    assert engine.ask(prompt(200)) == 192
