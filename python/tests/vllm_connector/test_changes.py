"""Weights that change in place, steps that vLLM rejects, and KV from elsewhere."""

import pytest
import torch
from servers import stats

import telpher

from .engine import prompt
from .layers import FULL, MAMBA, SHORT_WINDOW

EVERY_CACHE = pytest.mark.parametrize(
    "layers", [(FULL, FULL), (FULL, SHORT_WINDOW), (FULL, MAMBA)], ids=["full", "window", "mamba"]
)
SYNCHRONOUS = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}


@EVERY_CACHE
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("way", ["before", "within", "joining"])
def test_no_load_of_earlier_weights(start, force, layers, way, overlap):
    force(way)
    start(layers=layers).ask(prompt(200))
    engine = start(layers=layers, overlap=overlap)
    engine.train()
    assert engine.ask(prompt(200)) == 0
    assert engine.scheduler.reset_prefix_cache()
    assert engine.ask(prompt(200)) == 192, "the new weights have a cache too"
    assert start(layers=layers).ask(prompt(200)) == 192


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_no_rank_stores_after_one_ranks_weights_have_changed(start, server, rank, overlap):
    engine = start(tensor_parallel_size=2, overlap=overlap)
    engine.train(rank)
    engine.ask(prompt(200))
    assert stats(server.socket).ram_bytes == 0


def test_every_change_counts(start):
    engine = start(enable_prefix_caching=False)
    for _ in range(3):
        assert [engine.ask(prompt(200)) for _ in range(2)] == [0, 192]
        engine.train()


def test_a_change_in_the_middle_of_a_request(start, server):
    engine = start()
    engine.is_credulous = True
    request = engine.add(prompt(100), 200)
    engine.run_until(lambda: request.num_output_tokens == 10)
    engine.train()
    engine.drain()
    assert stats(server.socket).chunks == 1


def test_an_epoch_has_the_weights_of_its_first_step(start, server):
    engine = start()
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.ask(prompt(10))
    engine.train()
    engine.is_credulous = True
    engine.ask(prompt(200))
    assert stats(server.socket).chunks == 0


@EVERY_CACHE
def test_what_vllm_keeps_of_earlier_weights_is_never_stored(start, server, layers):
    engine = start(layers=layers)
    engine.ask(prompt(50))
    chunks = stats(server.socket).chunks
    engine.train()
    engine.ask(prompt(200, seed=1))
    engine.is_credulous = True
    assert [engine.ask(prompt(length)) for length in (200, 300)] == [48, 192]
    assert stats(server.socket).chunks == chunks
    engine.ask(prompt(200, seed=2))
    engine.is_credulous = False
    assert engine.scheduler.reset_prefix_cache()
    assert [engine.ask(prompt(200, seed)) for seed in (0, 2)] == [0, 192]


def test_a_reset_finds_a_single_weight(start):
    engine = start()
    engine.ask(prompt(200))
    engine.train(step=40000)
    assert engine.scheduler.reset_prefix_cache()
    assert engine.ask(prompt(200)) == 0
    assert engine.counts["failed_loads"] == 0


def test_a_users_call_finds_a_single_weight(start):
    engine = start(enable_prefix_caching=False)
    engine.ask(prompt(200))
    engine.collective_rpc(lambda _: None)
    assert engine.ask(prompt(200)) == 192
    engine.collective_rpc(lambda _: engine.train(step=40000))
    assert [engine.ask(prompt(200)) for _ in range(2)] == [0, 192]
    with pytest.raises(ZeroDivisionError):
        engine.collective_rpc(lambda _: engine.train(step=40000) or 1 / 0)
    assert engine.ask(prompt(200)) == 0


@pytest.mark.parametrize(
    "change",
    [lambda model: model.scales[777].add_(1), lambda model: model.register_forward_hook(print)],
    ids=["buffer", "hook"],
)
def test_a_users_call_that_leaves_the_parameters_alone(start, change):
    engine = start(enable_prefix_caching=False)
    model = engine.ranks[0].model
    model.register_buffer("scales", torch.ones(10_000))
    engine.collective_rpc(lambda _: None)
    engine.ask(prompt(200))
    # As a step may.
    model.scales += 1
    engine.collective_rpc(lambda _: None)
    assert engine.ask(prompt(200)) == 192
    engine.collective_rpc(lambda _: change(model))
    assert [engine.ask(prompt(200)) for _ in range(2)] == [0, 192]


def test_sleeping_weights_are_not_read(start):
    engine = start(enable_prefix_caching=False)
    engine.ask(prompt(200))
    [rank] = engine.ranks
    engine.collective_rpc(lambda rank: (rank.sleep(), setattr(rank, "get_model", None)))
    engine.collective_rpc(lambda rank: rank.wake_up(["kv_cache"]))
    assert engine.scheduler.reset_prefix_cache()
    del rank.get_model
    engine.train(step=40000)
    rank.wake_up()
    assert engine.ask(prompt(200)) == 0


@pytest.mark.parametrize("way", ["before", "within", "joining"])
def test_a_load_that_ends_before_its_check_starts(start, monkeypatch, force, way):
    force(way)
    start().ask(prompt(200))
    engine = start()
    engine.ranks[0].has_drafter = True
    engine.run_until(engine.add(prompt(10), 20).is_finished)
    engine.train()
    monkeypatch.setattr(telpher.Job, "poll", lambda job: job.wait(check=False))
    engine.add(prompt(10, seed=1), 20)
    assert engine.ask(prompt(200)) == 0


def test_a_pause_finds_a_single_weight_that_changes_during_it(start):
    engine = start()
    engine.ask(prompt(200))
    with engine.paused():
        engine.train(step=40000)
    engine.ask(prompt(200, seed=1))
    assert engine.ask(prompt(200)) == 0
    assert engine.scheduler.reset_prefix_cache()
    assert engine.ask(prompt(200, seed=1)) == 192, "the first request after it is stored"


def test_a_reload_counts_whatever_it_wrote(start):
    engine = start(enable_prefix_caching=False)
    engine.ask(prompt(200))
    engine.ranks[0].model_runner.on_target_weights_replaced()
    assert engine.ask(prompt(200)) == 0


@pytest.mark.parametrize("replaced", ["data", "parameter", "module"])
def test_weights_that_are_replaced(start, replaced):
    engine = start(enable_prefix_caching=False)
    engine.ask(prompt(200))
    [rank] = engine.ranks
    model, kept = rank.model, rank.model.weight.data
    if replaced == "data":
        model.weight.data = kept + 1
    elif replaced == "parameter":
        model.weight = torch.nn.Parameter(kept + 1)
    else:
        rank.model = rank.make_model(engine.config)
    assert engine.ask(prompt(200)) == 0


def test_a_step_without_a_job_has_no_check(start):
    engine, checks = start(), []
    [rank] = engine.ranks
    rank.get_model = lambda: checks.append(1) or rank.model
    engine.ask(prompt(70), 70)
    assert len(checks) == 2


def test_steps_whose_output_vllm_drops(start, server):
    engine = start(overlap=True)
    engine.add(prompt(200), 5)
    engine.step()
    engine.lose_outputs()
    engine.drain()
    assert engine.ask(prompt(300)) == 192, "vLLM's own cache has those blocks"
    assert stats(server.socket).chunks == 0
    engine.ask(prompt(200, seed=1))
    assert stats(server.socket).chunks == 3


def test_a_step_that_fails_before_its_jobs_start(start, force):
    force("before")
    start().ask(prompt(200, seed=1))
    engine = start(worker_apart=True)
    engine.run_until(engine.add(prompt(200)).is_finished)
    engine.add(prompt(200, seed=1))
    orders = engine.scheduler.schedule().kv_connector_metadata
    assert orders.loads
    assert orders.stores
    engine.lose_outputs()
    engine.drain()
    assert (engine.counts["failed_stores"], engine.counts["failed_loads"]) == (1, 1)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_whose_logits_are_not_numbers(start, server, overlap):
    engine = start(overlap=overlap)
    engine.nans[engine.add(prompt(200), 100).request_id] = 1
    engine.ask(prompt(200, seed=1))
    engine.ask(prompt(300))
    assert stats(server.socket).chunks == 3
    assert start().ask(prompt(200, seed=1)) == 192


@pytest.mark.parametrize("overlap", [False, True])
def test_what_another_connector_loads_is_never_stored(start, server, overlap):
    engine = start(beside=(None, SYNCHRONOUS), overlap=overlap)
    engine.is_credulous = True
    assert engine.ask(prompt(200), 100) == 199
    engine.scheduler.connector._connectors[1].get_num_new_matched_tokens = lambda *_: (0, False)
    assert engine.ask(prompt(300)) == 192, "this comes from vLLM's own cache"
    assert stats(server.socket).chunks == 0
    engine.ask(prompt(200, seed=1))
    assert stats(server.socket).chunks == 3
