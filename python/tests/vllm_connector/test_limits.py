"""What a request allows in its kv_transfer_params."""

import pytest
from servers import stats

from .engine import prompt
from .layers import BLOCK, FULL, MAMBA

TOKEN_BYTES = 2 * FULL.spec.page_size_bytes // BLOCK


@pytest.mark.parametrize(
    ("most", "stored"), [(0, 0), (15, 0), (63, 48), (130, 128), (9999, 288), (-1, 288), ("0", 288)]
)
def test_max_offload_tokens(start, server, most, stored):
    start().ask(prompt(200), 100, limits={"max_offload_tokens": most})
    assert stats(server.socket).ram_plain_bytes == stored * TOKEN_BYTES


def test_max_offload_tokens_with_recurrent_states(start, server):
    start(layers=(FULL, MAMBA)).ask(prompt(200), 50, limits={"max_offload_tokens": 0})
    assert stats(server.socket).ram_bytes == 0


@pytest.mark.parametrize(("most", "loaded"), [(0, 0), (100, 96), (128, 128), (9999, 288), (True, 288)])
def test_max_load_tokens(start, most, loaded):
    start().ask(prompt(300))
    assert start().ask(prompt(300), limits={"max_load_tokens": most}) == loaded


def test_max_load_tokens_counts_from_what_vllm_has(start):
    start().ask(prompt(300))
    engine = start()
    engine.ask(prompt(70))
    assert engine.ask(prompt(300), limits={"max_load_tokens": 64}) == 128


@pytest.mark.parametrize(
    ("tiers", "from_disk"),
    [
        ([], 0),
        ([{"medium": "cpu"}], 0),
        ([{"medium": "STORAGE", "locality": "REMOTE"}], 0),
        ([{"medium": "storage"}], 192),
        ([{"medium": "CPU"}, {"locality": "local"}], 192),
    ],
)
def test_kv_load_tiers(start, server, tiers, from_disk):
    start().ask(prompt(200))
    assert start().ask(prompt(200), limits={"kv_load_tiers": tiers}) == 192, "RAM is always allowed"
    server.stop()
    server.start()
    assert start().ask(prompt(200), limits={"kv_load_tiers": tiers}) == from_disk


@pytest.mark.parametrize(("value", "stored"), [(True, 96), ("true", 96), ("False", 192), (None, 192)])
def test_offload_prompt_only(start, server, value, stored):
    start(settings={"offload_prompt_only": value}).ask(prompt(100), 100)
    assert stats(server.socket).ram_plain_bytes == stored * TOKEN_BYTES
