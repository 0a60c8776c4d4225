"""A chat's next turn hits up to the last whole block of the turn before."""

import pytest
from servers import stats
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from telpher.vllm._keys import KeySpace

from .engine import make_config, prompt
from .layers import FULL, LONG_WINDOW, MAMBA, SHORT_WINDOW
from .test_scheduling import conversation, speculate


def next_turn(length, total):
    return conversation(length, total) + prompt(30, seed=9)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "layers",
    [(FULL,), (FULL, SHORT_WINDOW), (FULL, LONG_WINDOW), (SHORT_WINDOW,)],
    ids=["full", "window", "long window", "only a window"],
)
def test_the_next_turn(start, layers, overlap):
    start(layers=layers, overlap=overlap).ask(prompt(100), 80)
    assert start(layers=layers).ask(next_turn(100, 180)) == 176


def test_recurrent_states_need_no_short_chunk(start):
    start(layers=(FULL, MAMBA)).ask(prompt(100))
    assert start(layers=(FULL, MAMBA)).ask(next_turn(100, 101)) == 96


def test_rejected_drafts_are_left_out(start):
    start(adjust=speculate).ask(prompt(100), 60)
    assert start(adjust=speculate).ask(next_turn(100, 160)) == 144


def test_a_short_chunk_serves_only_its_own_tokens(start):
    start().ask(prompt(120))
    assert start().ask(prompt(111) + prompt(30, seed=9), limits={"max_offload_tokens": 0}) == 64
    assert start().ask(prompt(120), cache_salt="another") == 0
    assert start().ask(prompt(112)) == 96, "the last token is always computed"


def test_a_turn_that_a_stop_string_ends(start):
    engine = start(overlap=True)
    request = engine.add(prompt(100), 200)
    engine.run_until(lambda: request.num_output_tokens == 12)
    engine.abort_requests([request.request_id])
    engine.drain()
    assert start().ask(next_turn(100, 130)) == 96, "the step under way was never accepted"


def test_a_request_that_is_aborted_in_its_load_stores_nothing(start, server, force):
    force("before")
    start().ask(prompt(260))
    engine = start()
    request = engine.add(prompt(240))
    engine.step(before_workers=server.pause)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.abort_requests([request.request_id])
    server.resume()
    engine.drain()
    assert stats(server.socket).chunks == 4


@pytest.mark.parametrize(
    ("options", "limits", "hit"),
    [({"offload_prompt_only": True}, None, 96), ({}, {"max_offload_tokens": 150}, 144)],
)
def test_limits(start, options, limits, hit):
    start(settings=options).ask(prompt(100), 80, limits=limits)
    assert start().ask(next_turn(100, 180)) == hit


def test_a_repeated_request_stores_nothing(start):
    start().ask(prompt(120))
    engine = start()
    assert engine.ask(prompt(120)) == 112
    assert engine.counts["stored_bytes"] == 0


def test_finished_requests_share_a_check_of_the_weights(start, monkeypatch):
    monkeypatch.setattr("telpher.connector.pace.Pace.is_due", lambda self: False)
    engine = start()
    requests = [engine.add(prompt(20, seed), 2 + 3 * seed) for seed in range(6)]
    engine.drain()
    assert engine.counts["weight_checks"] == 1
    assert [start().ask([*request.all_token_ids, 5]) for request in requests[::5]] == [16, 32]


def test_a_change_of_the_weights_keeps_a_finished_requests_chunk_out(start, server):
    engine = start()
    request = engine.add(prompt(20), 20)
    engine.run_until(lambda: request.num_output_tokens == 5)
    engine.is_credulous = True
    engine.train()
    engine.drain()
    assert stats(server.socket).chunks == 0


def test_a_short_chunks_key_has_the_media_that_it_reaches(model):
    space = KeySpace(make_config(model, {}), 64)

    def keys(name, ends=(80, 96, 112)):
        image = MultiModalFeatureSpec(None, "image", name, PlaceholderRange(90, 20))
        chain = space.start(Request("0", [1] * 120, SamplingParams(), None, mm_features=[image]))
        chain.extend()
        return chain.short_keys(ends)

    assert [cat == dog for cat, dog in zip(keys("cat"), keys("dog"), strict=True)] == [True, False, False]
    assert keys("cat", [112]) == keys("cat")[2:]
