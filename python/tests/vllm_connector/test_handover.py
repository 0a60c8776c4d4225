"""A prompt goes from a prefill engine to a decode engine, as the proxies take it. The model checks every row."""

import json
import random
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from servers import Server, stats
from support import PATIENCE, eventually, free_port
from vllm.v1.request import RequestStatus

import telpher

from .engine import prompt
from .layers import FULL, LATENT, LOCAL, LONG_WINDOW, MAMBA, SHORT_WINDOW
from .rank import Rank
from .test_shapes import CPU
from .tokens import TokenRank, as_described

# What vLLM's and llm-d's proxies send first.
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
PREFILL |= dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))


@pytest.fixture(autouse=True)
def wait(monkeypatch):
    """Returns a function that sets how long a decode engine waits for chunks."""

    def wait(seconds):
        monkeypatch.setattr("telpher.connector.jobs.wait_seconds", lambda tokens: seconds)

    wait(PATIENCE / 4)
    return wait


@pytest.fixture
def producer(start):
    return lambda **options: start(**{"make_rank": TokenRank} | options, transfer={"kv_role": "kv_producer"})


@pytest.fixture
def consumer(start):
    return lambda **options: start(**{"make_rank": TokenRank} | options, transfer={"kv_role": "kv_consumer"})


def prefill(engine, tokens, new_tokens=1, limits=None):
    """Returns the answer's parameters, as soon as there are any."""
    request = engine.add(tokens, new_tokens, limits=PREFILL | (limits or {}))
    engine.run_until(request.is_finished)
    return json.loads(json.dumps(engine.transfer_params[request.request_id]))


def hand_over(first, second, tokens, **options):
    ticket = prefill(first, tokens, **options)
    first.drain()
    return second.ask(tokens, 5, limits=ticket)


def withhold_stores(engine):
    """The engine's stores start only once the function that this returns is called."""
    jobs = engine.scheduler.connector._scheduler.jobs
    jobs.take_stores = list
    return lambda: (vars(jobs).pop("take_stores"), engine.drain())


def test_a_producer_and_a_consumer_without_parameters(producer, consumer):
    producer().ask(prompt(490))
    assert consumer().ask(prompt(490), 5) == 489


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "layers",
    [(FULL, FULL), (LATENT,), (FULL, SHORT_WINDOW), (LONG_WINDOW, LOCAL)],
    ids=["full", "latent", "window", "window and local"],
)
def test_only_the_last_token_is_computed_again(producer, consumer, server, layers, overlap):
    first = producer(layers=layers, overlap=overlap, max_num_batched_tokens=128)
    second = consumer(layers=layers, overlap=overlap)
    lengths = [2, 16, 17, 64, 65, 122, 192, 208, 255]
    assert [hand_over(first, second, prompt(n, seed=n)) for n in lengths] == [n - 1 for n in lengths]
    assert first.counts["handovers_sent"] == second.counts["handovers_received"] == len(lengths)
    assert not any(rank.has_foreign_bytes() for rank in second.ranks)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"ranks": 2}, {"ranks": 1, "block": 32}),
        ({"ranks": 1, "block": 64}, {"ranks": 4}),
        ({"ranks": 2, "layers": (FULL, SHORT_WINDOW)}, {"ranks": 1, "layers": (FULL, SHORT_WINDOW)}),
        ({"ranks": 1, "backend": CPU}, {"ranks": 2, "backend": CPU}),
    ],
    ids=["fewer ranks", "more ranks", "window", "rows of whole blocks"],
)
def test_engines_of_different_shapes(producer, consumer, before, after):
    first, second = producer(**as_described(**before)), consumer(**as_described(**after))
    lengths = [17, 122, 192, 209, 490]
    assert [hand_over(first, second, prompt(n, seed=n)) for n in lengths] == [n - 1 for n in lengths]
    assert not any(rank.has_foreign_bytes() for rank in second.ranks)


@pytest.mark.parametrize("described", [False, True])
def test_pipeline_stages(producer, consumer, described):
    options, stages = as_described() if described else {}, {"pipeline_parallel_size": 2, "overlap": True}
    second = consumer(**options | ({} if described else stages))
    assert hand_over(producer(**options | stages), second, prompt(122)) == 121
    assert not any(rank.has_foreign_bytes() for rank in second.ranks)


def test_engines_that_do_both(start):
    first, second = start(make_rank=TokenRank), start(make_rank=TokenRank)
    assert hand_over(first, second, prompt(150)) == 149
    assert second.counts["stored_bytes"] == 0, "it has nothing new"
    assert start(make_rank=TokenRank).ask(prompt(150) + prompt(20, seed=1)) == 144, "a chat's next turn"


def test_a_prefill_of_what_its_engine_has_cached(start, consumer):
    first = start(make_rank=TokenRank)
    first.ask(prompt(150), limits={"max_offload_tokens": 0})
    assert hand_over(first, consumer(), prompt(150)) == 149
    assert hand_over(start(make_rank=TokenRank), consumer(), prompt(157)) == 156


def test_nobody_waits_for_a_window_that_the_prefill_has_dropped(producer, consumer):
    second = consumer(layers=(LOCAL,))
    assert hand_over(producer(layers=(LOCAL,), max_num_batched_tokens=100), second, prompt(150)) == 96
    assert second.counts["handovers_lost"] == 0


def test_the_open_block_is_not_shared(producer, consumer):
    first, second = producer(), consumer()
    ticket = prefill(first, prompt(100))
    first.drain()
    second.add(prompt(100), 30, limits=ticket)
    others = [second.add(prompt(length) + prompt(20, seed=length), 5) for length in (98, 100, 110)]
    second.drain()
    assert [other.num_output_tokens for other in others] == [5] * 3
    assert second.ask(prompt(99) + prompt(20, seed=1)) == 96


def test_a_block_that_is_still_written_to_is_not_stored(producer, consumer):
    second = consumer()
    assert hand_over(producer(), second, prompt(100), new_tokens=3) == 96
    assert not second.ranks[0].has_foreign_bytes()


@pytest.mark.parametrize(("length", "hit"), [(100, 96), (97, 96)])
def test_recurrent_states_arrive_up_to_the_last_whole_block(producer, consumer, length, hit):
    options = {"layers": (FULL, MAMBA), "make_rank": Rank}
    second = consumer(**options)
    assert hand_over(producer(**options), second, prompt(length)) == hit
    assert second.counts["handovers_received"] == 1


def test_a_draft_models_last_token_is_left_out(producer, consumer):
    def look_ahead(config):
        config.num_hash_lookahead_tokens = 1

    first, second = producer(adjust=look_ahead), consumer(adjust=look_ahead)
    assert [hand_over(first, second, prompt(n, seed=n)) for n in (100, 128, 129)] == [99, 127, 128]


def test_limits_of_the_request(producer, consumer):
    first = producer()
    assert hand_over(first, consumer(), prompt(150), limits={"max_offload_tokens": 0}) == 0
    assert hand_over(first, consumer(), prompt(150), limits={"max_offload_tokens": 149}) == 144
    ticket = prefill(first, prompt(150))
    first.drain()
    assert consumer().ask(prompt(150), limits=ticket | {"max_load_tokens": 70}) == 70


def test_chunks_are_stored_while_the_prefill_runs(producer, server):
    engine = producer(max_num_batched_tokens=64)
    engine.add(prompt(490), limits=PREFILL)
    engine.step()
    eventually(lambda: stats(server.socket).chunks == 1)


def test_the_answer_overtakes_the_stores(producer, consumer, server):
    first, second = producer(), consumer()
    first.ask(prompt(128))
    store = withhold_stores(first)
    request = second.add(prompt(300), 5, limits=prefill(first, prompt(300)))
    other = second.add(prompt(100, seed=1), 20)
    second.run_until(other.is_finished)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    eventually(lambda: stats(server.socket).loaded_bytes > 0)
    store()
    second.drain()
    assert second.computed[request.request_id] == 5


@pytest.mark.parametrize(("layers", "kept"), [((FULL,), 128), ((FULL, SHORT_WINDOW), 0)])
def test_what_never_arrives_is_recomputed(producer, consumer, wait, layers, kept):
    first, second = producer(layers=layers), consumer(layers=layers)
    first.ask(prompt(128))
    store = withhold_stores(first)
    wait(0.05)
    assert second.ask(prompt(300), 5, limits=prefill(first, prompt(300))) == kept
    assert second.counts["handovers_lost"] == 1
    store()


@pytest.mark.parametrize("ending", ["abort", "reset"])
def test_a_wait_ends_with_its_request(producer, consumer, wait, ending):
    first, second = producer(), consumer()
    store = withhold_stores(first)
    wait(10 * PATIENCE)
    request = second.add(prompt(300), limits=prefill(first, prompt(300)))
    second.step()
    if ending == "abort":
        second.abort_requests([request.request_id])
    else:
        assert second.scheduler.reset_prefix_cache(reset_running_requests=True)
    second.drain()
    store()


def test_few_requests_wait_at_once(producer, consumer, monkeypatch):
    monkeypatch.setattr("telpher.vllm._scheduler.MOST_WAITING", 1)
    first, second = producer(), consumer()
    store = withhold_stores(first)
    requests = [second.add(prompt(100, seed), limits=prefill(first, prompt(100, seed))) for seed in (0, 1)]
    second.run_until(requests[1].is_finished)
    store()
    second.drain()
    assert [second.computed[request.request_id] for request in requests] == [1, 100]


def test_a_ticket_is_not_declined_as_slow(producer, consumer):
    first, second = producer(), consumer(settings={"prefill_tokens_per_second": 1e12})
    assert [hand_over(first, second, prompt(100, seed)) for seed in (0, 1)] == [99, 99]
    first.ask(prompt(100, seed=2))
    assert second.ask(prompt(100, seed=2)) == 0


def test_chunks_are_held_until_they_are_loaded(producer, consumer, start, server, monkeypatch):
    monkeypatch.setattr("telpher.vllm._handovers._HOLD_SECONDS", 600)
    server.stop()
    server.start("--ram=2MiB")
    first, crowd = producer(), start(layers=(FULL,) * 4)
    ticket = prefill(first, prompt(150))
    first.drain()
    for seed in range(1, 30):
        crowd.ask(prompt(450, seed))
    assert stats(server.socket).ram_evictions > 0
    assert consumer().ask(prompt(150), limits=ticket) == 149
    eventually(lambda: stats(server.socket).holds == 0)


def test_a_hold_ends_by_itself(producer, server, monkeypatch):
    monkeypatch.setattr("telpher.vllm._handovers._HOLD_SECONDS", 0.2)
    engine = producer()
    prefill(engine, prompt(150))
    engine.drain()
    eventually(lambda: stats(server.socket).holds == 0)


def test_a_ticket_brings_no_other_prompts_kv_and_no_wait(producer, consumer, warnings):
    first, second = producer(), consumer()
    ticket = prefill(first, prompt(100))
    first.drain()
    assert second.ask([*prompt(99), 5], limits=ticket) == 96
    assert second.ask(prompt(100), limits=ticket, cache_salt="another") == 0
    odd = [None, "100", -1, 0, True, 1.5, 99, 2**63, [], {}]
    forged = [*odd, *(ticket["telpher"] | {name: value} for name in ticket["telpher"] for value in odd)]
    for seed, value in enumerate(forged, 1):
        assert second.ask(prompt(100, seed), limits=ticket | {"telpher": value}) == 0
    assert second.counts["handovers_lost"] == 0


def test_an_engine_of_another_identity_says_so_and_does_not_wait(producer, consumer, warnings):
    second = consumer(settings={"weights": "other"})
    assert hand_over(producer(), second, prompt(100)) == 0
    assert any("prefill engine's identity" in line for line in warnings)
    assert second.counts["handovers_lost"] == 0


def test_in_a_multiconnector_the_parameters_are_not_ours(start):
    assert prefill(start(beside=(None,)), prompt(100)) is None


def has_peer(server):
    with telpher.Cache(server=server.socket) as cache:
        tier = cache.tier_stats(telpher.Tier.PEER)
    return tier.members > 0 and not tier.members_down


@pytest.fixture
def peers(tmp_path, monkeypatch):
    """The settings for two servers that are each other's peers."""
    monkeypatch.setenv("TELPHER_PEER_SECRET", "the secret of this test")
    with ExitStack() as stack:
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, address in enumerate(addresses):
            flags = "--ram=64MiB", f"--peer-listen={address}", f"--peers={','.join(addresses)}"
            servers.append(Server(folder / f"{number}.sock", None, *flags))
            stack.callback(servers[-1].stop)
        for each in servers:
            eventually(partial(has_peer, each))
        yield servers


def test_between_peers(producer, consumer, peers):
    first = producer(**as_described(2), settings={"server": str(peers[0].socket)})
    second = consumer(**as_described(1), settings={"server": str(peers[1].socket), "prefill_tokens_per_second": 1e12})
    assert hand_over(first, second, prompt(490)) == 489
    eventually(lambda: stats(peers[0].socket).holds == 0)
    store = withhold_stores(first)
    request = second.add(prompt(300, seed=1), limits=prefill(first, prompt(300, seed=1)))
    for _ in range(20):
        second.step()
    store()
    second.drain()
    assert second.computed[request.request_id] == 1


@pytest.mark.parametrize("layers", [(FULL,), (FULL, SHORT_WINDOW)], ids=["full", "window"])
def test_random_traffic_in_little_room(start, server, wait, layers):
    server.stop()
    server.start("--ram=2MiB")
    wait(0.02)
    dice = random.Random(7)
    options = {"layers": layers, "make_rank": TokenRank, "overlap": True, "blocks": 70, "max_num_batched_tokens": 100}
    first, second, requests = start(**options), start(**options), []
    for _ in range(40):
        tokens = prompt(dice.randrange(1, 330), dice.randrange(6))
        requests.append(second.add(tokens, dice.randrange(1, 25), limits=prefill(first, tokens)))
        for _ in range(dice.randrange(8)):
            dice.choice((first, second)).step()
        if dice.random() < 0.3:
            second.abort_requests([dice.choice(requests[-4:]).request_id])
    first.drain()
    second.drain()
    assert second.counts["handovers_received"] > 0
