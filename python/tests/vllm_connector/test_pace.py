"""Chunks of generated tokens share a later check of the weights, and are as safe as with one of their own."""

import pytest
import torch
from servers import stats
from vllm.v1.core.sched.interface import PauseState

from .engine import prompt
from .test_scheduling import conversation

SCHEDULING = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


class Clock:
    now = 100.0


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("telpher.connector.pace.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def decoding(start):
    """Returns a function that starts an engine, and a request that has stored a chunk and has generated another."""

    def decoding(**options):
        engine = start(**options)
        request = engine.add(prompt(70), 400)
        run_to(engine, request, 135)
        return engine, request

    return decoding


def run_to(engine, request, tokens):
    engine.run_until(lambda: request.num_tokens >= tokens)


def stored(engine, server):
    """Ends the stores that have been decided on, without a further step."""
    side = engine.scheduler.connector._scheduler
    [rank] = engine.ranks
    side.hear(rank.telpher_sides[0].store(side.jobs.take_stores()))
    for store in rank.telpher_sides[0]._stores.values():
        store.job.wait()
    return stats(server.socket).chunks


@SCHEDULING
def test_chunks_wait_for_one_check(decoding, start, server, clock, overlap):
    engine, request = decoding(overlap=overlap)
    run_to(engine, request, 270)
    assert (engine.counts["weight_checks"], stored(engine, server)) == (1, 1)
    clock.now += 10
    run_to(engine, request, 275)
    assert (engine.counts["weight_checks"], stored(engine, server)) == (2, 4)
    assert start().ask(conversation(70, 270)) == 256


@SCHEDULING
@pytest.mark.parametrize("cause", ["prefill", "load", "rest", "pause", "call", "reset"])
def test_what_ends_the_wait(decoding, start, server, overlap, cause):
    start().ask(prompt(70, seed=2))
    engine, request = decoding(overlap=overlap)
    assert stored(engine, server) == 2
    if cause in ("prefill", "load"):
        engine.add(prompt(70, seed=1 if cause == "prefill" else 2))
    elif cause == "rest":
        engine.abort_requests([request.request_id])
    elif cause == "pause":
        engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    elif cause == "call":
        engine.collective_rpc(lambda _: engine.train())
    else:
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        engine.abort_requests([request.request_id])
    engine.is_credulous = True
    for _ in range(4):
        engine.step()
    assert stored(engine, server) == 3 + (cause == "prefill")


def test_an_engine_in_its_callers_process_does_not_wait(decoding, server):
    engine, _ = decoding(in_process=True)
    assert stored(engine, server) == 2


@SCHEDULING
@pytest.mark.parametrize("needy", ["running", "waiting"])
def test_waiting_chunks_give_way_to_a_request_that_needs_their_blocks(start, overlap, needy):
    engine = start(overlap=overlap, blocks=20, max_model_len=300)
    done = engine.add(prompt(10), 185)
    run_to(engine, done, 150)
    # It keeps the engine from idle steps, which would check.
    other = engine.add(prompt(1, seed=1), 250 if needy == "running" else 200)
    engine.run_until(done.is_finished)
    assert engine.counts["weight_checks"] <= 1
    if needy == "running":
        engine.run_until(other.is_finished)
        assert other.num_preemptions == 0
    else:
        engine.run_until(engine.add(prompt(150, seed=2), limits={"max_offload_tokens": 0}).is_finished)
        assert other.num_output_tokens < 100


@SCHEDULING
@pytest.mark.parametrize("rank", [0, 1])
def test_a_write_that_is_undone_before_the_check(start, server, overlap, rank):
    """A trainer that shares the memory tries other weights on one request, and then puts the old ones back."""
    engine = start(overlap=overlap, tensor_parallel_size=2)
    engine.ask(prompt(70))
    weights = engine.ranks[rank].model.weight.data
    before, bystander = weights.clone(), engine.add(prompt(1, seed=2), 50)
    weights += 1
    engine.run_until(engine.add(prompt(60, seed=1), 10).is_finished)
    assert (bystander.is_finished(), engine.counts["weight_checks"]) == (False, 1)
    weights.copy_(before)
    engine.drain()
    assert stats(server.socket).chunks == 1


@pytest.mark.parametrize("state", [PauseState.UNPAUSED, PauseState.PAUSED_NEW])
def test_calls_that_replace_a_tensor_for_a_few_steps(decoding, server, state):
    engine, request = decoding()
    engine.scheduler.set_pause_state(state)
    model = engine.ranks[0].model
    original = model.weight
    engine.collective_rpc(lambda _: setattr(model, "weight", torch.nn.Parameter(original + 1)))
    run_to(engine, request, 140)
    engine.collective_rpc(lambda _: setattr(model, "weight", original))
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert stats(server.socket).chunks == 2


def test_sleeping_weights_vouch_for_no_chunk(start, server):
    engine = start(overlap=True)
    engine.ask(prompt(70))
    request = engine.add(prompt(60, seed=1), 20)
    run_to(engine, request, 70)
    engine.abort_requests([request.request_id])
    [rank] = engine.ranks
    rank.sleep()
    rank.get_model = None
    engine.drain()
    assert stats(server.socket).chunks == 1
