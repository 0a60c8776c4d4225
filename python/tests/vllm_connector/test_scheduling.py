"""Only final tokens are stored, and no block changes hands under a job."""

import random

import pytest
from servers import stats
from support import eventually
from vllm.config import SpeculativeConfig
from vllm.v1.request import RequestStatus

from .engine import answer, prompt
from .layers import FULL, LOCAL, LONG_WINDOW, MAMBA, SHORT_WINDOW


def speculate(config):
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=5,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def conversation(length, total, seed=0):
    return prompt(length, seed) + [answer(position) for position in range(length, total)]


def abort(engine, request):
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)


@pytest.mark.parametrize("overlap", [False, True])
def test_chunked_prefill(start, overlap):
    start(max_num_batched_tokens=50, overlap=overlap).ask(prompt(300))
    assert start().ask(prompt(300)) == 288


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("adjust", [None, speculate], ids=["plain", "rejected drafts"])
def test_generated_tokens(start, overlap, adjust):
    engine = start(overlap=overlap, adjust=adjust)
    engine.ask(prompt(50), 90)
    assert any(step.spec_decoding_stats for step in engine.stats) == bool(adjust)
    assert start(adjust=adjust).ask(conversation(50, 140)) == 128


def test_a_sampled_token_has_no_kv_until_it_is_fed_back(start, server):
    start().ask(prompt(12), 4)
    assert stats(server.socket).chunks == 0
    start().ask(prompt(60), 4)
    assert start().ask(conversation(60, 70)) == 48


def test_a_draft_models_chunk_depends_on_the_next_token(start):
    def look_ahead(config):
        config.num_hash_lookahead_tokens = 1

    start(adjust=look_ahead).ask(prompt(200))
    assert start(adjust=look_ahead).ask(prompt(129) + prompt(50, seed=1)) == 128
    assert start(adjust=look_ahead).ask(prompt(128) + prompt(50, seed=2)) == 64


@pytest.mark.parametrize("ending", ["finish", "abort", "preempt"])
def test_blocks_outlive_their_request_until_they_are_stored(start, server, ending):
    engine = start(blocks=40)
    request = engine.add(prompt(200), 1 if ending == "finish" else 50)
    engine.step(before_workers=server.pause)
    if ending == "preempt":
        engine.scheduler.running.remove(request)
        engine.scheduler._preempt_request(request, 0)
    abort(engine, request)
    # These are too short to be looked up, and overwrite every block that they can get.
    for seed in range(1, 50):
        engine.run_until(engine.add(prompt(15, seed)).is_finished)
    server.resume()
    engine.drain()
    assert start().ask(prompt(200)) == 192


def test_an_aborted_load_writes_to_no_other_requests_blocks(start, server, force):
    force("before")
    start().ask(prompt(200))
    engine = start(blocks=40)
    request = engine.add(prompt(200))
    engine.step(before_workers=server.pause)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    abort(engine, request)
    others = [engine.add(prompt(15, seed), 60) for seed in range(1, 8)]
    engine.run_until(lambda: others[0].num_output_tokens > 3)
    server.resume()
    engine.drain()
    assert [other.num_output_tokens for other in others] == [60] * 7
    eventually(lambda: stats(server.socket).holds == 0)


def test_a_preempted_request_loads_what_it_had_computed(start):
    engine = start(blocks=34, enable_prefix_caching=False)
    requests = [engine.add(prompt(200, seed), 120) for seed in range(2)]
    engine.drain()
    assert requests[1].num_preemptions == 1
    assert engine.counts["loaded_tokens"] == 256


def test_prompt_logprobs_need_every_token_computed(start):
    start().ask(prompt(200))
    assert start().ask(prompt(200), sampling={"prompt_logprobs": 1}) == 0


def test_roles(start):
    start(transfer={"kv_role": "kv_consumer"}).ask(prompt(200))
    assert start().ask(prompt(200)) == 0
    assert start(transfer={"kv_role": "kv_producer"}).ask(prompt(200)) == 0
    assert start(transfer={"kv_role": "kv_consumer"}).ask(prompt(200)) == 199


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "layers",
    [(FULL,), (FULL, SHORT_WINDOW), (LONG_WINDOW, LOCAL), (FULL, MAMBA)],
    ids=["full", "window", "window and local", "mamba"],
)
def test_random_traffic_in_little_room(start, server, force, layers, overlap):
    server.stop()
    server.start("--ram=2MiB")
    dice = random.Random(5)
    engine = start(layers=layers, overlap=overlap, blocks=70, max_num_batched_tokens=100)
    requests = []
    for _ in range(40):
        force([None, "before", "within", "joining"][len(requests) % 4])
        tokens = prompt(dice.randrange(1, 330), dice.randrange(4))
        requests.append(engine.add(tokens, dice.randrange(1, 25)))
        for _ in range(dice.randrange(6)):
            engine.step()
        if dice.random() < 0.3:
            abort(engine, dice.choice(requests[-4:]))
    engine.drain()
    assert engine.counts["loads"] > 0
    eventually(lambda: stats(server.socket).holds == 0)
