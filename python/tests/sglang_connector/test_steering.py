"""Tenants, hints and the reasons for misses. What the core makes of each hint is tested with vLLM's scheduler."""

import re

import pytest
from servers import chunks_by_tenant, forget, stats, status
from support import PATIENCE, eventually

from telpher import NO_TENANT, tenant_of

from .engine import prompt, request

ANN, BOB = tenant_of("ann"), tenant_of("bob")


def hinted(tokens, **parameters):
    return {"sampling_params": request(tokens)["sampling_params"] | {"custom_params": parameters}}


def ask(engine, seed, parameters=(), **fields):
    """Returns the tokens that came from Telpher, once it has been told all."""
    engine.flush()
    cached = engine.ask(tokens := prompt(200, seed), **hinted(tokens, **dict(parameters)) | fields).cached
    engine.inside(lambda scheduler: scheduler.telpher._requests._steering._errands.wait(PATIENCE))
    return cached


def restart(engine, server, *flags):
    server.stop()
    server.start(*flags)
    eventually(lambda: ask(engine, 999) == 192)


@pytest.mark.parametrize("ranks", [1, 2])
def test_tenants_and_misses(start, server, ranks):
    engine, salts = start(tp_size=ranks, settings={"log_misses": True}), ("ann", "bob", None)
    assert [ask(engine, 0, cache_salt=salt) for salt in salts] == [0, 0, 0]
    assert chunks_by_tenant(server.socket).keys() == {ANN, BOB, NO_TENANT}
    forget(server.socket, ANN)
    assert [ask(engine, 0, cache_salt=salt, rid=f"again {salt}") for salt in salts] == [0, 192, 192]
    [bob] = (row for row in status(server.socket)["tenants"] if row["tenant"] == BOB.hex())
    assert bob["saved_seconds"] == pytest.approx(192, rel=0.1)
    engine.ask(prompt(10) + prompt(30, 1))
    missed = {name: count for name, count in engine.counts.items() if name.startswith("missed_")}
    assert missed == {"missed_never_stored": 3, "missed_forgotten": 1, "missed_too_short": 1}
    assert engine.log().count("for request 'again ann', which missed: forgotten") == 1
    assert not re.search(r"\bbob\b", engine.log())

    assert ask(engine, 1, {"telpher_pin_seconds": "long"}) == 0
    assert engine.log().count("'telpher_pin_seconds' is 'long'") == engine.counts["refused_hints"] == 1
    ask(engine, 2, {"telpher_ttl_seconds": 1}, cache_salt="brief")
    eventually(lambda: tenant_of("brief") not in chunks_by_tenant(server.socket))
    assert (ask(engine, 2, cache_salt="brief"), engine.counts["missed_expired"]) == (0, 1)


def test_hints_keep_a_prompt_through_a_flood(start, server):
    engine = start(enable_priority_scheduling=True, default_priority_value=0, settings={"tenant": "bob"})
    ask(engine, 0, cache_salt="ann")
    assert list(chunks_by_tenant(server.socket)) == [BOB]
    size = stats(server.socket).ram_bytes

    restart(engine, server)
    before = stats(server.socket).ram_bytes
    # The hit is declined, so only a prefetch reads it.
    engine.inside(lambda scheduler: setattr(scheduler.telpher._link.finder, "choose", decline))
    assert ask(engine, 0, {"telpher_prefetch": True}, cache_salt="ann") == 0
    assert (stats(server.socket).ram_bytes - before, engine.counts["missed_declined"]) == (size, 1)
    engine.inside(lambda scheduler: delattr(scheduler.telpher._link.finder, "choose"))

    restart(engine, server, f"--ram={10 * size}B", "--policy=lru")
    retain = {"action_id": "a", "action_type": "cpu.retain", "action_version": "1", "payload": {"lease_id": "b"}}
    kinds = [
        {},
        {"parameters": {"telpher_pin_seconds": 600}},
        {"session_id": "chat"},
        {"priority": 1},
        {"kv_hints": {"protocol_version": "0.1", "message_id": "m", "actions": [retain]}},
    ]
    for seed, fields in enumerate([*kinds, *[{}] * 12]):
        ask(engine, seed, **fields)
    assert [ask(engine, seed) for seed in reversed(range(5))] == [192, 192, 192, 192, 0]


def decline(found, start, limit, speed):
    from telpher.connector.finder import Hit

    return Hit(start, start, limit)
