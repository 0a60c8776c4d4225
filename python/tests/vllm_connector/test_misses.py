"""An operator can learn why a request missed, and whether the engine has its server."""

import logging

import pytest
from servers import chunk_files, damage, forget, stats
from support import PATIENCE, eventually

from telpher import NO_TENANT

from .engine import prompt
from .layers import FULL, SHORT_WINDOW
from .test_hints import flood, report


def miss(engine, **parameters):
    """Returns the reason in the answer, which has to be the one that is counted."""
    before = engine.counts.copy()
    reason = report(engine, telpher_explain=True, **parameters)["miss"]
    counted = {name: n for name, n in (engine.counts - before).items() if name.startswith("missed_")}
    assert counted == ({f"missed_{reason}": 1} if reason else {})
    return reason


def restart(server, *flags):
    server.stop()
    server.start(*flags)


@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, SHORT_WINDOW)], ids=["full", "window"])
def test_a_new_prompt_and_its_repetitions(start, layers):
    first = start(layers=layers)
    assert [miss(first), miss(first), miss(first, seed=1, length=63)] == ["never_stored", None, "too_short"]
    assert [miss(first, seed=2, length=n) for n in (20, 63, 63)] == ["too_short", "too_short", None]
    second = start(layers=layers)
    assert report(second, telpher_explain=True) == {"loaded_tokens": 192, "miss": None, "refused": []}
    assert [miss(second, length=255), miss(second, length=400)] == [None, "never_stored"]


def test_evicted(start, server):
    restart(server, "--ram=2MiB", "--policy=lru")
    engine = start(layers=[FULL] * 8)
    flood(engine, 16, first=0)
    assert miss(engine) == "evicted"


def test_expired_and_forgotten(start, server):
    start().ask(prompt(200), limits={"telpher_ttl_seconds": 1})
    eventually(lambda: stats(server.socket).chunks == 0)
    assert miss(start()) == "expired"
    forget(server.socket, NO_TENANT)
    assert miss(start()) == "forgotten"


def test_another_identity(start, model):
    start().ask(prompt(200))
    (model / "pytorch_model.bin").write_bytes(b"other weights")
    assert miss(start()) == "other_identity"


def test_declined_as_slow(start):
    start().ask(prompt(200))
    start().ask(prompt(200))
    assert miss(start(settings={"prefill_tokens_per_second": 1e15})) == "declined"


def test_not_allowed(start, server):
    start().ask(prompt(200))
    assert miss(start(), max_load_tokens=64) == miss(start(transfer={"kv_role": "kv_producer"})) == "not_allowed"
    restart(server)
    assert miss(start(), length=300, kv_load_tiers=[]) == "not_allowed"


def test_a_failed_load(start, server):
    start().ask(prompt(200))
    server.stop()
    for path in chunk_files(server.folder):
        damage(path)
    server.start()
    assert miss(start()) == "load_failed"


def test_a_request_without_keys(start):
    engine = start()
    engine.scheduler.connector._scheduler.keys.root = lambda request: None
    assert miss(engine) == "uncacheable"


def test_an_idle_engine_reports_its_server(start, server, monkeypatch):
    def gauge():
        engine.input_queue.get(timeout=PATIENCE)
        engine._notify_idle_state_callbacks()
        return engine.output_queue.get_nowait()[1].scheduler_stats.kv_connector_stats["connected"]

    monkeypatch.setattr("telpher.connector.server._LOOKOUT_SECONDS", 0.05)
    engine = start()
    assert gauge() == 1
    server.kill()
    assert (gauge(), miss(engine)) == (0, "server_down")
    server.start()
    assert gauge() == 1


@pytest.mark.parametrize("warnings", [logging.INFO], indirect=True)
def test_the_log_has_each_miss_and_no_salt(start, warnings):
    engine = start(settings={"log_misses": True})
    for _ in range(2):
        engine.ask(prompt(200), cache_salt="a secret")
    misses = [line for line in warnings if "for request" in line]
    assert misses == ["Telpher loaded 0 of 200 prompt tokens for request '0', which missed: never_stored"]
    assert not any("a secret" in line for line in warnings)
