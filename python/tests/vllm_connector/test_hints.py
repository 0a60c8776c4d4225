"""What requests ask of the cache, and what the engine tells it about them."""

from unittest import mock

import pytest
from servers import stats, status
from support import PATIENCE, eventually
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from telpher import Namespace, tenant_of

from .engine import prompt
from .layers import FULL, MAMBA, SHORT_WINDOW
from .test_handover import PREFILL

# A prompt of this length takes a sixth of the small RAM.
LENGTH, HIT = 200, 192


def settle(engine):
    engine.drain()
    engine.scheduler.connector._scheduler._steering._errands.wait(PATIENCE)


def ask(engine, seed, new_tokens=1, **fields):
    """Returns the tokens that came from Telpher, since vLLM's own cache is emptied first."""
    assert engine.scheduler.reset_prefix_cache()
    hit = engine.ask(prompt(LENGTH, seed), new_tokens, **fields)
    settle(engine)
    return hit


def flood(engine, count=8, first=100, **fields):
    for seed in range(first, first + count):
        ask(engine, seed, **fields)


def action(kind, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "message", [KvHintAction("action", kind, "1.0", payload)])}


def report(engine, seed=0, length=LENGTH, **parameters):
    request = engine.add(prompt(length, seed), limits=parameters)
    settle(engine)
    return engine.transfer_params[request.request_id]["telpher_report"]


@pytest.fixture
def small(start, server):
    """Returns a function that starts an engine on a server whose RAM takes six prompts, and which has nothing else."""

    def small(*flags, **options):
        engine = start(**options)
        ask(engine, 999)
        size = stats(server.socket).ram_bytes
        server.stop()
        server.start(f"--ram={6 * size}B", "--policy=lru", *(flag.format(size) for flag in flags))
        return start(**options)

    return small


@pytest.mark.parametrize(
    "fields",
    [
        {"limits": {"telpher_pin_seconds": 600}},
        {"limits": {"telpher_keep_seconds": 600}},
        {"session_id": "chat"},
        {"priority": -1},
        action("cpu.retain", lease_id="chat", ttl_s=600),
        action("telpher.hints", telpher_pin_seconds=600),
    ],
    ids=["pin", "keep", "session", "priority", "retain", "pin by action"],
)
def test_a_prompt_outlasts_a_flood(small, fields):
    engine = small()
    flood(engine, 2, first=0)
    ask(engine, 2, cache_salt="ann", **fields)
    flood(engine)
    assert [ask(engine, 2, cache_salt="ann"), ask(engine, 1)] == [HIT, 0]
    assert engine.counts["refused_hints"] == 0


@pytest.mark.parametrize("layers", [(FULL, SHORT_WINDOW), (FULL, MAMBA)], ids=["window", "state"])
@pytest.mark.parametrize("hint", ["telpher_pin_seconds", "telpher_keep_seconds"])
def test_so_do_its_windows_and_states(small, layers, hint):
    engine = small(layers=layers)
    ask(engine, 0, limits={hint: 600})
    flood(engine)
    assert ask(engine, 0) == HIT


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"priority": 1}, {}),
        ({"limits": {"telpher_keep_seconds": 0}}, {}),
        ({"session_id": "chat"}, {"session_id": "chat", "limits": {"telpher_keep_seconds": 0}}),
        ({"session_id": "chat"}, action("cpu.invalidate", lease_id="chat")),
    ],
    ids=["priority", "no return", "end of session", "invalidate"],
)
def test_a_prompt_goes_before_older_ones(small, first, second):
    engine = small()
    flood(engine, 4, first=0)
    ask(engine, 4, **first)
    engine.ask(prompt(5), **second)
    settle(engine)
    flood(engine, 2)
    assert [ask(engine, 0), ask(engine, 4)] == [HIT, 0]


def test_one_priority_for_all_says_nothing(small):
    engine = small()
    flood(engine, 7, first=0, priority=5)
    assert [ask(engine, 5, priority=5), ask(engine, 0, priority=5)] == [HIT, 0]


def test_a_tenants_priorities_put_no_other_tenants_chunks_first(small):
    engine = small()
    flood(engine, 4, first=0)
    for _ in range(10):
        engine.ask(prompt(5), cache_salt="bob", priority=-1)
    ask(engine, 4, cache_salt="ann")
    flood(engine, 2, cache_salt="bob", priority=-1)
    assert ask(engine, 4, cache_salt="ann") == HIT


@pytest.mark.parametrize(("salt", "left"), [("ann", 0), ("bob", HIT)])
def test_only_its_tenant_releases_a_session(small, salt, left):
    engine = small()
    ask(engine, 0, cache_salt="ann", session_id="chat")
    engine.ask(prompt(5), cache_salt=salt, session_id="chat", **action("cpu.release"))
    flood(engine)
    assert ask(engine, 0, cache_salt="ann") == left


@pytest.mark.parametrize("loaded", [HIT, 0])
def test_the_end_of_a_session_spares_what_it_shared(small, loaded):
    engine = small()
    flood(engine, 5, first=0)
    assert ask(engine, 4, session_id="chat", limits={"telpher_keep_seconds": 0, "max_load_tokens": loaded}) == loaded
    flood(engine, 2)
    assert ask(engine, 4) == HIT


def test_a_request_in_the_queue_keeps_its_prefix(small, start, monkeypatch):
    monkeypatch.setattr("telpher.connector.steering._WAITING_SECONDS", 600)
    engine, other = small(max_num_seqs=1), start()
    flood(other, 2, first=0)
    running = engine.add(prompt(5), 100, limits={"max_offload_tokens": 0})
    waiting = engine.add(prompt(LENGTH, 0))
    engine.run_until(lambda: running.num_output_tokens > 40)
    engine.scheduler.connector._scheduler._steering._errands.wait(PATIENCE)
    flood(other)
    engine.drain()
    assert (LENGTH - engine.computed[waiting.request_id], ask(other, 1)) == (HIT, 0)


def test_a_pin_stays_within_the_tenants_quota(small, server, warnings):
    engine = small("--quota=tenant=ann,ram={}B")
    ask(engine, 0, cache_salt="ann", limits={"telpher_pin_seconds": 600})
    ask(engine, 1)
    [ann] = (row for row in status(server.socket)["tenants"] if row["tenant"] == tenant_of("ann").hex())
    assert ann["pinned_bytes"] <= ann["ram_quota_bytes"] / 2
    [warning] = warnings
    assert "half its quota" in warning
    assert engine.counts["refused_hints"] == 1


def test_a_pin_takes_only_what_is_stored(start, server):
    def pins(seed, stored):
        answer = report(engine, seed, telpher_pin_seconds=600, max_offload_tokens=stored, telpher_explain=True)
        return sum(row["pins"] for row in status(server.socket)["tenants"]), answer["refused"]

    start().ask(prompt(LENGTH, 2))
    engine = start()
    assert [pins(0, 0), pins(1, 64), pins(2, 0)] == [(0, ["a pin needs a stored prompt"]), (1, []), (4, [])]


@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, SHORT_WINDOW)], ids=["full", "window"])
def test_a_prefetch_starts_before_the_request_is_scheduled(start, server, layers):
    start(layers=layers).ask(prompt(LENGTH), cache_salt="ann")
    server.stop()
    server.start()
    engine = start(layers=layers)
    engine.add(prompt(LENGTH), cache_salt="ann", limits={"telpher_prefetch": True})
    engine.scheduler.connector._scheduler._steering._errands.wait(PATIENCE)
    engine.drain()
    assert engine.stats[0].connector_prefix_cache_stats.hits_by_source == {"host": HIT}


def test_a_time_to_live_is_each_requests_own(start, server):
    engine = start()
    engine.add(prompt(LENGTH, 0), limits={"telpher_ttl_seconds": 1})
    engine.add(prompt(LENGTH, 1))
    engine.drain()
    eventually(lambda: stats(server.socket).chunks == 3)
    assert [ask(engine, 0), ask(engine, 1)] == [0, HIT]


def test_a_time_to_live_goes_on_to_the_decode_engine(start):
    engine = start()
    request = engine.add(prompt(LENGTH), limits=PREFILL | {"telpher_ttl_seconds": 60, "telpher_explain": True})
    engine.drain()
    answer = engine.transfer_params[request.request_id]
    assert answer["telpher_ttl_seconds"] == 60
    assert report(start(), **answer, telpher_explain=True)["refused"] == []


@pytest.mark.parametrize(
    "fields", [{"limits": {"telpher_ttl_seconds": "1h"}}, action("cpu.invalidate", scope="request")]
)
def test_what_was_not_meant_to_stay_is_not_stored(start, server, fields):
    start().ask(prompt(LENGTH), **fields)
    assert stats(server.socket).chunks == 0


def test_nor_does_the_decode_engine_store_it(start, server):
    engine = start()
    request = engine.add(prompt(LENGTH), limits=PREFILL | {"telpher_ttl_seconds": "1h"})
    engine.drain()
    start().ask(prompt(LENGTH), limits=engine.transfer_params[request.request_id])
    assert stats(server.socket).chunks == 0


def test_a_refusal_is_in_the_answer_the_log_and_the_counter(start, server, warnings):
    engine = start(settings={"most_pin_seconds": 60})
    wanted = ["'telpher_pin_seconds' is 61: want a number from 1 to 60", "a pin needs a prompt of 64 tokens or more"]
    answers = report(engine, telpher_pin_seconds=61), report(engine, 1, length=60, telpher_pin_seconds=60)
    assert [answer["refused"] for answer in answers] == [[cause] for cause in wanted]
    assert warnings == [f"Telpher refuses a hint of request '{n}': {cause}" for n, cause in enumerate(wanted)]
    assert engine.counts["refused_hints"] == 2
    assert not any(row["pins"] for row in status(server.socket)["tenants"])


def test_hints_do_not_mind_a_server_that_is_down(start, server):
    engine = start()
    server.kill()
    ask(engine, 0, session_id="chat", limits={"telpher_pin_seconds": 60, "telpher_prefetch": True})
    ask(engine, 1)
    assert engine.counts["refused_hints"] == 2


def test_a_plain_request_costs_its_two_lookups(start):
    engine = start()
    with mock.patch.object(Namespace, "lookup", autospec=True, side_effect=Namespace.lookup) as lookup:
        request = engine.add(prompt(LENGTH), 100, cache_salt="ann")
        settle(engine)
    assert (lookup.call_count, engine.transfer_params[request.request_id]) == (2, None)
