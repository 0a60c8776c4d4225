"""The connector over a tier that another host has filled."""

import threading

import pytest
from servers import chunk_files, stats
from support import PATIENCE

from telpher import Cache, Namespace, Tier

from .engine import prompt


@pytest.fixture
def filled(start, server, tmp_path):
    """Leaves two prompts in a shared directory, and nothing in the server's RAM."""
    flags = f"--shared-dir={tmp_path / 'shared'}", "--shared-capacity=1GiB", "--ram=64MiB"
    server.stop()
    server.start(*flags)
    engine = start()
    for seed in 0, 1:
        engine.ask(prompt(200, seed=seed))
    engine.close()
    server.stop()
    server.start(*flags)


def lookups(server):
    with Cache(server=server.socket) as cache:
        return cache.tier_stats(Tier.SHARED).lookups


@pytest.mark.usefixtures("filled")
def test_a_slow_tier_is_declined_and_its_chunks_are_then_kept_here(start, server):
    engine = start()
    assert engine.ask(prompt(200, seed=0)) == 192, "this load gives the tier a rate"
    assert engine.stats[0].connector_prefix_cache_stats.hits_by_source == {"disk": 192}
    assert stats(server.socket).stored_bytes == 0

    engine = start(settings={"prefill_tokens_per_second": 1e12})
    assert engine.ask(prompt(200, seed=1)) == 0
    assert engine.counts["declined_tokens"] == 192
    engine = start()
    assert engine.ask(prompt(200, seed=1)) == 192
    assert engine.stats[0].connector_prefix_cache_stats.hits_by_source == {"host": 192}


@pytest.mark.usefixtures("filled")
def test_a_request_that_waits_asks_other_hosts_once(start, server):
    engine = start()
    request = engine.add(prompt(200, seed=0), 1)
    offer = engine.scheduler.connector.get_num_new_matched_tokens
    assert offer(request, 0)[0] == 192
    asked = lookups(server)
    assert [offer(request, 0)[0] for _ in range(3)] == [192] * 3
    assert lookups(server) == asked > 0


@pytest.mark.usefixtures("filled")
@pytest.mark.parametrize("lost", [slice(None), slice(None, None, 2)], ids=["all", "some"])
def test_a_hit_that_is_gone_when_it_is_loaded_is_recomputed_and_kept(start, tmp_path, lost):
    def remove():
        for path in sorted(chunk_files(tmp_path / "shared"), key=lambda path: path.stat().st_mtime_ns)[lost]:
            path.unlink()

    engine = start()
    requests = [engine.add(prompt(200, seed=seed), 5) for seed in (0, 1)]
    engine.step(before_workers=remove)
    engine.drain()
    assert [request.num_output_tokens for request in requests] == [5, 5]
    assert engine.counts["failed_loads"] > 0
    engine = start()
    for seed in 0, 1:
        assert engine.ask(prompt(200, seed=seed)) == 192
    assert engine.counts["failed_loads"] == 0


@pytest.fixture
def answer(monkeypatch):
    """Other hosts answer only once this is set, and a step waits for them as briefly as it does outside the tests."""
    event, lookup = threading.Event(), Namespace.lookup

    def slow_lookup(self, keys, *, local, **options):
        assert local or event.wait(PATIENCE / 6), "the scheduler has waited for other hosts"
        return lookup(self, keys, local=local, **options)

    monkeypatch.setattr("telpher.connector.searches._STEP_SECONDS", 0.01)
    monkeypatch.setattr(Namespace, "lookup", slow_lookup)
    yield event
    event.set()


def test_running_requests_go_on_while_other_hosts_are_asked(filled, start, answer):
    engine = start()
    answer.set()
    running = engine.add(prompt(100, seed=2), 10)
    engine.run_until(lambda: running.num_output_tokens)
    answer.clear()
    waiting = engine.add(prompt(200, seed=0))
    engine.run_until(running.is_finished)
    assert not waiting.num_computed_tokens
    answer.set()
    engine.drain()
    assert engine.computed[waiting.request_id] == 8


def test_a_request_does_without_other_hosts_that_take_too_long(filled, start, answer, monkeypatch):
    engine = start()
    answer.set()
    assert engine.ask(prompt(200, seed=0)) == 192
    answer.clear()
    monkeypatch.setattr("telpher.connector.searches._GIVE_UP_SECONDS", 0.05)
    engine = start()
    assert [engine.ask(prompt(200, seed=seed)) for seed in (0, 1)] == [192, 0]
