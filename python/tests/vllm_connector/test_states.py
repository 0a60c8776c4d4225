"""What vLLM does with recurrent states from 0.36 on."""

from dataclasses import replace

import pytest
from servers import stats
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from .engine import prompt
from .layers import BLOCK, FULL, MAMBA
from .rank import IS_035

pytestmark = pytest.mark.skipif(IS_035, reason="vLLM 0.35 has neither detached states nor aligned prefills")


def mamba(**params):
    """It saves a state from the middle of a step, to a block that is in no request's table."""
    params |= {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": BLOCK}
    return replace(MAMBA, manager_config=MambaManager.config(enable_prefix_caching=True, **params))


def test_a_detached_state_is_stored(start):
    layers = (FULL, mamba())
    first = start(layers=layers)
    request = first.add(prompt(200))
    first.step()
    assert first.computed[request.request_id] == 200, "no step has ended where the state is"
    first.drain()
    assert start(layers=layers).ask(prompt(200)) == 192


def test_a_detached_state_from_another_connectors_kv_is_in_doubt(start, server):
    engine = start(layers=(mamba(),), beside=(None, {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}))
    engine.is_credulous = True
    other = engine.scheduler.connector._connectors[1]
    other.get_num_new_matched_tokens = lambda *_: (32, False)
    assert engine.ask(prompt(200)) == 32
    other.get_num_new_matched_tokens = lambda *_: (0, False)
    assert engine.ask(prompt(300)) == 192, "this comes from vLLM's own cache"
    assert stats(server.socket).chunks == 0
    engine.ask(prompt(200, seed=1))
    assert stats(server.socket).chunks == 1


def test_a_detached_state_of_a_step_without_numbers_is_in_doubt(start, server):
    engine = start(layers=(mamba(),))
    engine.nans["0"] = 1
    engine.ask(prompt(200))
    assert engine.ask(prompt(300)) == 192, "this comes from vLLM's own cache"
    assert stats(server.socket).chunks == 0


def test_an_aligned_prefill_keeps_two_tokens(start):
    """A single one would run as a decode, whose bits differ."""
    layers = (FULL, mamba(prefill_chunk_alignment=BLOCK))
    start(layers=layers).ask(prompt(194))
    assert [start(layers=layers).ask(prompt(length)) for length in (194, 193)] == [192, 0]
