"""Data-parallel engines that share experts, with their group's store in a process of its own."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from servers import stats
from vllm.config import ModelConfig
from vllm.v1.engine.core import EngineCore

from telpher.connector.hooks import intercept

from .engine import prompt

HOST_A_STORE = """
import socket, sys, torch
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def host():
    with subprocess.Popen([sys.executable, "-c", HOST_A_STORE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.port = int(host.stdout.readline())
        yield host
        host.kill()


@pytest.fixture
def neighbour(start, host, monkeypatch, tmp_path):
    client = torch.distributed.TCPStore("127.0.0.1", host.port, timeout=timedelta(seconds=60))
    store = torch.distributed.PrefixStore(str(tmp_path), client)
    group = SimpleNamespace(cpu_group=torch.distributed.ProcessGroup(store, 0, 2))
    monkeypatch.setattr("vllm.distributed.parallel_state._DP", group)

    def neighbour(has_experts=True, **options):
        def adjust(config):
            config.parallel_config.data_parallel_size = 2
            monkeypatch.setattr(ModelConfig, "is_moe", has_experts)

        monkeypatch.setattr(ModelConfig, "is_moe", False)
        engine = start(adjust=adjust, enable_prefix_caching=False, **options)
        # A step would now wait for the other engine's.
        monkeypatch.setattr("vllm.forward_context.DPMetadata.make", lambda *_: None)
        return engine

    return neighbour


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_call_that_only_one_engine_gets(neighbour, has_experts):
    first, second = neighbour(has_experts), neighbour(has_experts)
    assert [first.ask(prompt(200)), second.ask(prompt(200))] == [0, 192]
    second.collective_rpc(lambda worker: None)
    assert [first.ask(prompt(200)), second.ask(prompt(200))] == [0 if has_experts else 192] * 2
    assert [first.ask(prompt(200)), second.ask(prompt(200))] == [192] * 2, "they go on caching"


@pytest.mark.parametrize("finder", ["a step", "a reset", "a step for the other engine"])
def test_a_write_that_only_one_engine_finds(neighbour, server, finder):
    first, second = neighbour(), neighbour()
    second.train()
    if finder == "a step":
        second.ask(prompt(200, seed=1))
    elif finder == "a reset":
        assert second.scheduler.reset_prefix_cache()
    else:
        second.execute_dummy_batch()
    first.ask(prompt(200))
    assert stats(server.socket).chunks == 0


def test_a_second_call_before_an_epochs_first_check(neighbour, server):
    first, second = neighbour(), neighbour()
    second.collective_rpc(lambda worker: None)
    first.ask(prompt(200))
    first.add(prompt(200, seed=1))
    first.step(before_workers=lambda: second.collective_rpc(lambda worker: None))
    first.drain()
    assert stats(server.socket).chunks == 0


def test_no_load_overtakes_what_a_failed_call_has_queued(neighbour):
    def note_load(load, *arguments, **options):
        order.append("load")
        return load(*arguments, **options)

    engine, order = neighbour(), []
    engine.ask(prompt(200))
    with pytest.raises(ZeroDivisionError):
        engine.collective_rpc(lambda worker: 1 / 0)
    [rank] = engine.ranks
    rank.synchronize_device = lambda: order.append("wait")
    intercept(rank.telpher_sides[0]._worker, "load", note_load)
    engine.ask(prompt(200))
    assert order[:2] == ["wait", "load"]


def test_engines_that_start_with_different_weights(neighbour, server):
    first, second = neighbour(), neighbour(settings={"weights": "other"})
    first.ask(prompt(200))
    second.ask(prompt(200))
    assert stats(server.socket).chunks == 0


def test_a_write_between_two_epochs(neighbour):
    first, second = neighbour(), neighbour()
    first.ask(prompt(200))
    assert second.scheduler.reset_prefix_cache(reset_connector=True)
    second.train()
    second.execute_dummy_batch()
    assert first.ask(prompt(200)) == 0


def test_a_write_soon_after_another(neighbour, monkeypatch):
    first, second = neighbour(), neighbour()
    monkeypatch.setattr("telpher.connector.pace._LEAST_SECONDS", 10)
    second.train()
    second.execute_dummy_batch()
    for _ in range(2):
        first.ask(prompt(200))
        second.execute_dummy_batch()
    assert first.ask(prompt(200)) == 192
    second.train()
    second.ask(prompt(200, seed=1))
    assert first.ask(prompt(200)) == 0
    for _ in range(2):
        hits = [first.ask(prompt(200)), second.ask(prompt(200))]
    assert hits == [192, 192], "they do not keep renewing each other's keys"


def test_an_engine_that_stores_nothing_still_checks_its_experts(neighbour, server):
    first, second = neighbour(), neighbour()
    second.train()
    second.ask(prompt(10))
    first.ask(prompt(200))
    assert stats(server.socket).chunks == 0


def test_an_idle_engine_goes_on_checking_after_a_call_that_fails(neighbour):
    first, second = neighbour(), neighbour()
    with pytest.raises(ZeroDivisionError):
        second.collective_rpc(lambda worker: 1 / 0)
    hits = []
    for _ in range(3):
        second.execute_dummy_batch()
        hits.append(first.ask(prompt(200)))
    assert hits[-1] == 192
    second.train()
    second.scheduler.connector._scheduler.pace.hurry()
    second.execute_dummy_batch()
    assert first.ask(prompt(200)) == 0


def test_a_readiness_probe_is_no_change(neighbour):
    engine = neighbour()
    engine.ask(prompt(200))
    engine.is_sleeping = lambda: False
    engine.ranks[0].has_incomplete_weight_update = lambda: False
    assert EngineCore.is_inference_ready(engine)
    assert engine.ask(prompt(200)) == 192


# The last one leaves no store for any further test.
@pytest.mark.parametrize("harm", [signal.SIGSTOP, signal.SIGKILL], ids=["stuck", "gone"])
def test_nothing_is_stored_without_word_of_the_others(neighbour, server, host, monkeypatch, harm):
    monkeypatch.setattr("telpher.vllm._neighbours._PATIENCE_SECONDS", 0.2)
    engine, began = neighbour(), time.monotonic()
    host.send_signal(harm)
    os.waitid(os.P_PID, host.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    try:
        assert [engine.ask(prompt(200)) for _ in range(2)] == [0, 0]
        engine.collective_rpc(lambda worker: None)
    finally:
        host.send_signal(signal.SIGCONT)
    assert time.monotonic() - began < 30, "it has waited for the store's client to give up"
    assert stats(server.socket).chunks == 0
