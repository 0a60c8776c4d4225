"""However a real vLLM's weights change, its answers are those of the new ones, and other engines get none of its KV."""

import pytest
import torch
from servers import stats
from vllm.platforms import current_platform

from .real import ask, random_prompt, save_model

FIRST, SECOND, THIRD = map(random_prompt, range(3))
# Only the samples can see this, as with a trainer that shares the memory.
BEHIND_ITS_BACK = "llm_engine.engine_core.engine_core.model_executor.collective_rpc"


def reload(engine, checkpoint):
    engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": checkpoint})


def nudge(model):
    """Is a trainer's step: one weight in a hundred, of one tensor."""
    weights = model.model.layers[0].self_attn.qkv_proj.weight.data
    weights += torch.rand_like(weights) < 0.01


def nudge_in_worker(worker):
    nudge(worker.get_model())


def edit_one_weight(model):
    model.model.embed_tokens.weight.data[FIRST[0], 5] += 1


def stretch_positions(model):
    """RoPE's tables are buffers."""
    for name, buffer in model.named_buffers():
        if "rotary" in name:
            buffer.mul_(0.5)


def ask_and_reset(llm, tokens, **options):
    return ask(llm, tokens, length=1), llm.reset_prefix_cache(**options)


@pytest.mark.parametrize("in_process", [True, False], ids=["one process", "several"])
def test_a_reload_and_resets(start_real, tmp_path, in_process):
    first, other = save_model(tmp_path / "first"), save_model(tmp_path / "other", seed=1)
    engine = start_real(first, in_process=in_process)
    before = engine.ask(FIRST)
    for seed in range(10, 30):
        assert engine.run(ask_and_reset, random_prompt(seed))[1]
        assert engine.run(ask_and_reset, random_prompt(seed))[0].cached == 512

    reload(engine, other)
    assert engine.call("reset_prefix_cache")
    assert (after := engine.ask(FIRST)).equals(engine.truth(FIRST))
    assert not after.equals(before)
    engine.ask(SECOND)

    for checkpoint in first, other:
        engine.ask(THIRD, length=1)
        reload(engine, checkpoint)
        assert engine.call("reset_prefix_cache", reset_connector=True)
        assert engine.ask(THIRD).equals(engine.truth(THIRD))
    engine.close()

    fresh = start_real(first)
    assert (second := fresh.ask(SECOND)).equals(fresh.truth(SECOND))
    assert (again := fresh.ask(FIRST)).equals(before)
    assert (second.cached, again.cached) == (0, 512)


def test_raw_writes_with_no_reset(start_real, tmp_path, server):
    engine = start_real(save_model(tmp_path), enable_prefix_caching=False)
    for method, write in (
        ("apply_model", nudge),
        ("apply_model", stretch_positions),
        ("collective_rpc", nudge_in_worker),
        (BEHIND_ITS_BACK, nudge_in_worker),
    ):
        before = engine.ask(FIRST)
        assert engine.ask(FIRST).cached == 512
        engine.call(method, write)
        assert (after := engine.ask(FIRST)).equals(engine.truth(FIRST))
        assert not after.equals(before)

    chunks = stats(server.socket).chunks
    engine.call(BEHIND_ITS_BACK, nudge_in_worker)
    engine.ask(SECOND)
    assert engine.call("reset_prefix_cache")
    assert stats(server.socket).chunks == chunks

    engine.ask(FIRST)
    engine.call("apply_model", edit_one_weight)
    assert engine.ask(FIRST).cached == 0


@pytest.mark.parametrize("reset_connector", [True, False])
def test_waking_with_new_weights(start_real, tmp_path, reset_connector):
    """A CPU's sleep is a pause that resets."""
    engine = start_real(save_model(tmp_path), enable_sleep_mode=not current_platform.is_cpu())
    before = engine.ask(FIRST, length=1)
    engine.call("sleep", 1, reset_connector=reset_connector)
    engine.call("wake_up")
    assert engine.ask(FIRST, length=1).cached == (0 if reset_connector else 512)
    engine.call("sleep", 1, reset_connector=reset_connector)
    engine.call("wake_up", ["weights"])
    engine.call("apply_model", nudge)
    engine.call("wake_up")
    assert (after := engine.ask(FIRST, length=1)).equals(engine.truth(FIRST, length=1))
    assert not after.equals(before)
