"""New weights, by each of SGLang's routes and behind its back, get no old KV and leave none under the old keys."""

import pytest
import torch
from safetensors.torch import load_file
from servers import stats

from .engine import prompt, request
from .test_failures import pause

OLD, NEW = prompt(200), prompt(200, 1)


def value_weights(scheduler):
    return scheduler.tp_worker.model_runner.model.model.layers[0].self_attn.qkv_proj.weight


@torch.inference_mode()
def train(scheduler):
    value_weights(scheduler).mul_(1.5)


@torch.inference_mode()
def edit_one_weight(scheduler):
    value_weights(scheduler)[-1, 77] += 50


def from_disk(engine, other):
    assert engine.call(lambda own: own.update_weights_from_disk(str(other)))[0]


def from_tensors(engine, other):
    def update(own):
        own.begin_weight_update()
        assert own.update_weights_from_tensor(list(load_file(other / "model.safetensors").items()))[0]
        own.end_weight_update()

    engine.call(update)


def within_a_session(engine, _):
    """A trainer writes by RDMA."""
    engine.call(lambda own: own.begin_weight_update())
    engine.inside(train)
    engine.call(lambda own: own.end_weight_update())


def by_a_call(engine, _):
    engine.inside(lambda scheduler: setattr(scheduler, "edit", lambda: edit_one_weight(scheduler)))
    engine.call(lambda own: own.collective_rpc("edit"))


def by_a_hook(engine, _):
    def steer(scheduler):
        scheduler.tp_worker.model_runner.model.model.embed_tokens.register_forward_hook(lambda *call: -call[-1])

    engine.inside(lambda scheduler: setattr(scheduler, "steer", lambda: steer(scheduler)))
    engine.call(lambda own: own.collective_rpc("steer"))


def before_a_flush(engine, _):
    engine.inside(edit_one_weight)
    engine.flush()


def in_a_pause(engine, _):
    def resume(own):
        from sglang.srt.managers.io_struct import ContinueGenerationReqInput

        own.loop.run_until_complete(own.tokenizer_manager.continue_generation(ContinueGenerationReqInput()))

    engine.call(pause("retract"))
    engine.inside(edit_one_weight)
    engine.call(resume)


def in_a_sleep(engine, _):
    engine.call(lambda own: own.release_memory_occupation())
    engine.inside(edit_one_weight)
    engine.call(lambda own: own.resume_memory_occupation())


def unannounced(engine, _):
    engine.inside(train)


@pytest.mark.parametrize(
    "change",
    [
        *(from_disk, from_tensors, within_a_session, by_a_call, by_a_hook),
        *(before_a_flush, in_a_pause, in_a_sleep, unannounced),
    ],
)
def test_new_weights(start, models, change):
    engine = start()
    engine.ask(OLD)
    engine.flush()
    change(engine, models(seed=1))
    assert engine.hit(OLD) == 0
    engine.flush()
    engine.ask(NEW)
    engine.flush()
    assert engine.hit(NEW) == 192, "it goes on caching for itself"
    fresh = start()
    assert (fresh.hit(NEW), fresh.hit(OLD)) == (0, 192)


@pytest.mark.parametrize("first", ["within", "before", "store"])
def test_one_ranks_weights_change_unannounced(start, server, first):
    engine = start(tp_size=2)
    engine.ask(OLD)
    engine.flush()
    chunks = stats(server.socket).chunks
    engine.inside(train, rank=1)
    if first == "store":
        engine.ask(NEW)
        assert stats(server.socket).chunks == chunks
    else:
        engine.force(first)
    assert engine.hit(OLD) == 0


def test_what_the_tree_has_of_earlier_weights_is_not_stored(start, server):
    engine = start()
    engine.ask(OLD)
    chunks = stats(server.socket).chunks
    engine.inside(train)
    for _ in range(2):
        assert engine.ask(OLD + NEW).cached >= 200
    assert stats(server.socket).chunks == chunks
    assert "stores nothing until /flush_cache" in engine.log()
    engine.flush()
    assert engine.hit(OLD + NEW) == 0
    assert stats(server.socket).chunks > chunks


def test_chunks_that_wait_for_their_check_when_another_sees_the_change(start, server):
    engine = start()
    engine.inside(lambda own: setattr(own.telpher._stores, "advance", lambda: None))
    engine.inside(train)
    engine.send(request(NEW))
    engine.end()

    def see_change(scheduler):
        link = scheduler.telpher._link
        link.read_weights()
        link.watch.begin()
        del scheduler.telpher._stores.advance
        return bool(scheduler.telpher._stores)

    assert engine.inside(see_change)
    engine.settle()
    assert stats(server.socket).chunks == 0


def test_calls_that_change_nothing_keep_the_keys(start):
    engine = start()
    engine.ask(OLD)
    assert not engine.call(lambda own: own.update_weights_from_disk("/no/such/model"))[0]
    engine.call(lambda own: (own.release_memory_occupation(), own.resume_memory_occupation()))
    engine.call(lambda own: own.collective_rpc("is_fully_idle"))
    engine.flush()
    assert engine.hit(OLD) == 192


def test_clearing_the_storage_moves_one_engine_to_fresh_keys(start):
    engine = start()
    engine.ask(OLD)
    assert engine.call(lambda own: own.loop.run_until_complete(own.tokenizer_manager.clear_hicache_storage())).success
    engine.flush()
    assert (engine.hit(OLD), start().hit(OLD)) == (0, 192)
