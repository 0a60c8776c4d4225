"""Whose a request's chunks are, and what the server is told with its loads."""

import pytest
from servers import chunks_by_tenant, forget, status
from support import eventually

from telpher import NO_TENANT, tenant_of

from .engine import prompt
from .layers import FULL, MAMBA, SHORT_WINDOW
from .test_handover import PREFILL, withhold_stores
from .test_reporting import EVENTS, blocks
from .tokens import TokenRank

ANN, BOB = tenant_of("ann"), tenant_of("bob")


@pytest.mark.parametrize(
    ("layers", "length", "hit"), [((FULL, FULL), 230, 224), ((FULL, SHORT_WINDOW), 230, 224), ((FULL, MAMBA), 340, 336)]
)
def test_an_erased_tenant_misses_and_the_others_hit(start, server, layers, length, hit):
    engine, salts = start(layers=layers), ("ann", "bob", None)
    for salt in salts:
        engine.add(prompt(length), cache_salt=salt)
    engine.drain()
    chunks = chunks_by_tenant(server.socket)
    assert chunks == dict.fromkeys((ANN, BOB, NO_TENANT), chunks[ANN])
    forget(server.socket, ANN)
    engine = start(layers=layers)
    assert [engine.ask(prompt(length), cache_salt=salt) for salt in salts] == [0, hit, hit]
    assert engine.counts["failed_loads"] == 0


@pytest.mark.parametrize(("setting", "tenant"), [("bob", BOB), (f"tag:{BOB.hex()}", BOB), ("tag:none", NO_TENANT)])
def test_the_operator_names_the_tenant_and_salts_still_part_the_keys(start, server, setting, tenant):
    start(settings={"tenant": setting}).ask(prompt(200), cache_salt="ann")
    assert chunks_by_tenant(server.socket) == {tenant: 3}
    engine = start(settings={"tenant": setting})
    assert [engine.ask(prompt(200), cache_salt=salt) for salt in (None, "ann")] == [0, 192]


def hand_over(start, **settings):
    """Returns the decode engine, once it has been given a request whose chunks were still on their way."""
    first = start(make_rank=TokenRank, transfer={"kv_role": "kv_producer"})
    second = start(make_rank=TokenRank, transfer={"kv_role": "kv_consumer"}, settings=settings)
    let_go = withhold_stores(first)
    request = first.add(prompt(150), limits=PREFILL, cache_salt="ann")
    first.run_until(request.is_finished)
    second.add(prompt(150), 5, limits=first.transfer_params[request.request_id], cache_salt="ann")
    second.step()
    let_go()
    second.drain()
    return second


def test_a_handover_is_the_tenants(start, server):
    assert hand_over(start).counts["handovers_received"] == 1
    assert list(chunks_by_tenant(server.socket)) == [ANN]


def test_a_decode_engine_of_another_tenant_does_not_wait(start):
    counts = hand_over(start, tenant="bob").counts
    assert (counts["loads"], counts["handovers_lost"]) == (0, 0)


def test_a_router_hears_of_an_erasure(start, server):
    engine = start(**EVENTS)
    engine.ask(prompt(200), cache_salt="ann")
    assert blocks(engine, "CPU")
    forget(server.socket, ANN)
    eventually(lambda: engine.ask(prompt(5)) == 0 and not blocks(engine, "CPU"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_time_saved_is_counted_once(start, server, ranks):
    options = {"tensor_parallel_size": ranks, "settings": {"prefill_tokens_per_second": 2}}
    start(**options).ask(prompt(230), cache_salt="ann")
    assert start(**options).ask(prompt(230), cache_salt="ann") == 224
    [ann] = (row for row in status(server.socket)["tenants"] if row["tenant"] == ANN.hex())
    assert ann["saved_seconds"] == pytest.approx(112, rel=0.1)
