"""A failed load is recomputed, and vLLM goes on serving whatever happens to the server."""

import itertools

import pytest
from servers import chunk_files, damage, stats
from support import eventually
from vllm.v1.request import RequestStatus

from .engine import prompt
from .layers import FULL, LONG_WINDOW, MAMBA, SHORT_WINDOW


def store_with_one_damaged_file(start, server, **options):
    """Stores four chunks, damages a file of the last, and leaves the arena cold."""
    engine = start(**options)
    engine.ask(prompt(200))
    server.stop()
    earlier = set(chunk_files(server.folder))
    server.start()
    engine = start(**options)
    engine.ask(prompt(260))
    server.stop()
    damage(max(set(chunk_files(server.folder)) - earlier, key=lambda path: path.stat().st_size))
    server.start()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_tokens_before_a_damaged_chunk_are_kept(start, server, ranks, overlap):
    options = {"tensor_parallel_size": ranks, "overlap": overlap}
    store_with_one_damaged_file(start, server, **options)
    engine = start(**options)
    assert engine.ask(prompt(260), 5) == 192
    assert engine.counts["failed_loads"] == 1
    assert stats(server.socket).corrupt_parts == 1
    assert start(**options).ask(prompt(260)) == 256, "the chunk is stored again"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "layers",
    [(FULL, SHORT_WINDOW), (FULL, FULL, MAMBA, MAMBA), (LONG_WINDOW, LONG_WINDOW)],
    ids=["two groups", "mamba", "only a window"],
)
def test_other_groups_recompute_the_request(start, server, layers, ranks):
    options = {"layers": layers, "tensor_parallel_size": ranks}
    store_with_one_damaged_file(start, server, **options)
    engine = start(**options)
    assert engine.ask(prompt(260), 5) == 0
    assert engine.counts["failed_loads"] == 1
    assert start(**options).ask(prompt(260)) == 256


@pytest.mark.parametrize("way", ["before", "within", "joining"])
def test_a_server_that_dies_under_a_load(start, server, force, way):
    force(way)
    start().ask(prompt(200))
    engine = start()
    request = engine.add(prompt(200))
    engine.step(before_workers=server.kill)
    engine.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert engine.computed[request.request_id] == 200
    assert engine.counts["failed_loads"] == 1


def test_serving_while_the_server_is_down_and_after(start, server):
    earlier = start()
    earlier.ask(prompt(200))
    earlier.close()
    server.stop()
    engine = start()
    assert engine.ask(prompt(200, seed=1)) == 0
    assert engine.counts["failed_stores"] == 1
    server.start()
    eventually(engine.is_connected)
    assert engine.ask(prompt(200)) == 192


def test_a_stuck_server_takes_one_lookup_and_few_blocks(start, server, monkeypatch):
    monkeypatch.setattr("telpher.connector.jobs.LATE_SECONDS", 0)
    engine = start(blocks=40)
    server.pause()
    for seed in range(8):
        request = engine.add(prompt(200, seed))
        engine.run_until(request.is_finished)
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 39 - 12
    server.resume()
    engine.drain()
    assert stats(server.socket).misses <= 3


def test_no_load_from_a_tier_slower_than_recomputing(start):
    start().ask(prompt(200))
    assert start().ask(prompt(200)) == 192, "this load gives the tier a rate"
    engine = start(settings={"prefill_tokens_per_second": 1e12})
    assert engine.ask(prompt(200)) == 0
    assert engine.counts["declined_tokens"] == 192


@pytest.mark.parametrize(("step_seconds", "loaded"), [(1e-9, 0), (1000, 192)])
def test_the_speed_of_recomputing_is_measured(start, monkeypatch, step_seconds, loaded):
    start().ask(prompt(200))
    start().ask(prompt(200))
    clock = itertools.count(0, step_seconds)
    monkeypatch.setattr("telpher.connector.ways.monotonic", lambda: next(clock))
    engine = start(settings={"prefill_tokens_per_second": None})
    engine.ask(prompt(200, seed=1))
    assert engine.ask(prompt(200)) == loaded
