"""vLLM's reset succeeds whenever it would without a connector, and no job outlives it."""

import random
import re

import pytest
from servers import stats
from support import eventually, run
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import telpher

from .engine import prompt
from .layers import FULL, MAMBA, SHORT_WINDOW


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_straight_after_a_request(start, ranks, overlap):
    engine = start(blocks=20, overlap=overlap, tensor_parallel_size=ranks, max_model_len=256)
    engine.run_until(engine.add(prompt(200)).is_finished)
    assert engine.scheduler.reset_prefix_cache()
    engine.ask(prompt(250, seed=1))
    assert engine.ask(prompt(200)) == 192


@pytest.mark.parametrize("ending", ["length", "stop string"])
def test_an_engine_that_takes_no_further_step_has_stored(start, server, ending):
    engine = start(in_process=True, overlap=True)
    request = engine.add(prompt(200), 1 if ending == "length" else 50)
    engine.run_until(lambda: request.num_output_tokens)
    engine.abort_requests([request.request_id])
    eventually(lambda: stats(server.socket).chunks == 3)


def test_with_a_stuck_server(start, server, monkeypatch):
    monkeypatch.setattr("telpher.vllm._worker._DRAIN_SECONDS", 0.1)
    engine = start()
    request = engine.add(prompt(200))
    engine.step(before_workers=server.pause)
    assert request.is_finished()
    assert engine.scheduler.reset_prefix_cache()
    assert engine.counts["stored_bytes"] == 0


@pytest.mark.parametrize("aborted", [False, True])
@pytest.mark.parametrize("way", ["before", "joining"])
def test_under_a_load(start, server, force, way, aborted):
    force(way)
    start().ask(prompt(200))
    engine = start()
    request = engine.add(prompt(200))
    engine.step(before_workers=server.pause)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    if aborted:
        engine.abort_requests([request.request_id])
    assert engine.scheduler.reset_prefix_cache() == aborted, "as if the request were running"
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    server.resume()
    engine.ask(prompt(300, seed=1))
    assert request.num_output_tokens == (not aborted)


@pytest.mark.parametrize("way", ["before", "joining"])
def test_jobs_that_reach_the_workers_after_it_never_start(start, server, force, way):
    force(way)
    start().ask(prompt(200, seed=1))
    engine = start(worker_apart=True)
    engine.run_until(engine.add(prompt(200)).is_finished)
    request, before = engine.add(prompt(200, seed=1)), stats(server.socket)
    engine.step(before_workers=lambda: engine.scheduler.reset_prefix_cache(reset_running_requests=True))
    engine.drain()
    after = stats(server.socket)
    assert (after.chunks, after.loaded_bytes, request.num_output_tokens) == (before.chunks, before.loaded_bytes, 1)


def test_blocks_that_another_connector_keeps(start):
    start().ask(prompt(200))
    engine = start(beside=(None, {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}))
    engine.scheduler.connector._connectors[1].request_finished_all_groups = lambda *_: (True, None)
    engine.scheduler.connector._connectors[1].request_finished = lambda *_: (True, None)
    engine.run_until(engine.add(prompt(200)).is_finished)
    assert engine.counts["loads"] == 1
    assert not engine.scheduler.reset_prefix_cache()


def test_a_stuck_server_does_not_hold_up_a_pause(start, server, monkeypatch):
    monkeypatch.setattr("telpher.connector.jobs.LATE_SECONDS", 0)
    engine = start()
    engine.add(prompt(200))
    engine.step(before_workers=server.pause)
    engine.step()
    assert engine.scheduler.has_requests()
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert not engine.scheduler.has_requests()


def test_the_log_says_what_a_reset_leaves_and_how_to_erase_it(start, server, warnings):
    (engine := start()).ask(prompt(200))
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    [command] = re.findall("remains.*`telpher (.*)`", "\n".join(warnings))
    assert stats(server.socket).chunks == 3
    run(telpher.command_path(), *command.split(), "--server", server.socket)
    assert stats(server.socket).chunks == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", [(FULL,), (FULL, SHORT_WINDOW), (FULL, MAMBA)], ids=["full", "window", "mamba"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_random_traffic_with_resets_and_new_weights(start, force, layers, overlap, ranks):
    dice = random.Random(7)
    engine = start(layers=layers, overlap=overlap, blocks=90, max_num_batched_tokens=100, tensor_parallel_size=ranks)
    requests = []
    for _ in range(60):
        force([None, "before", "within", "joining"][len(requests) % 4])
        requests.append(engine.add(prompt(dice.randrange(1, 330), dice.randrange(3)), dice.randrange(1, 6)))
        for _ in range(dice.randrange(12)):
            engine.step()
        if dice.random() < 0.2:
            engine.abort_requests([dice.choice(requests[-3:]).request_id])
        if dice.random() < 0.4:
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
            if dice.random() < 0.25:
                engine.train(dice.randrange(2) % ranks)
    engine.drain()
    assert engine.counts["loads"] > 0
