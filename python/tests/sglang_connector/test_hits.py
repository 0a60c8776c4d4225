"""Each kind of cache and each way to load, against a recompute and against SGLang's own tree."""

import patience
import pytest
from servers import stats

from telpher.connector.hooks import intercept

from .engine import ON_GPU, prompt, request

WAYS = ["within", "before"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"page_size": 16, "disable_overlap_schedule": True}),
        ("llama", {"page_size": 4, "chunked_prefill_size": 48, "enable_mixed_chunk": True}),
        ("llama", {"tp_size": 2, "variables": {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}}),
        ("latent", {"page_size": 16}),
        ("latent", {"tp_size": 2}),
        ("window", {}),
        ("long window", {"page_size": 16, "chunked_prefill_size": 96}),
    ],
)
def test_hits(start, models, kind, options):
    engine = start(models(kind), **options)
    for seed, way in enumerate(WAYS):
        engine.force(way)
        tokens = prompt(257, seed)
        assert engine.ask([*tokens[:256], 3]).cached == 0
        from_tree = engine.ask(tokens)
        engine.flush()
        assert engine.ask(tokens) == from_tree
        engine.flush()
        # Other endings of the same text; and the second finds a part of it in the tree.
        assert engine.hit(tokens[:85] + prompt(100, 10 + seed)) == 64
        assert engine.hit(tokens[:200] + prompt(100, 20 + seed)) == 192
    counts = engine.counts
    assert (counts["loads"], counts["loads_within_step"], counts["failed_loads"]) == (6, 3, 0)


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("llama", {"page_size": 16}), ("window", {})])
def test_a_chats_next_turn_hits_to_the_end_of_the_answer(start, models, kind, options):
    engine = start(models(kind), **options)
    for seed, way in enumerate(WAYS):
        engine.force(way)
        question = prompt(100, seed)
        chat = question + engine.ask(question, 65).tokens + prompt(20, 9)
        engine.flush()
        assert engine.hit(chat) == 160


def test_only_the_prompt_is_stored_if_asked(start):
    engine = start(settings={"offload_prompt_only": True})
    chat = prompt(100) + engine.ask(prompt(100), 65).tokens
    engine.flush()
    assert engine.hit(chat) == 96


def test_engines_of_other_shapes_hit_each_others_chunks(start):
    start(tp_size=2, page_size=16).ask(prompt(200))
    one = start(page_size=8)
    assert one.hit(prompt(200)) == 192
    one.ask(prompt(200, 1))
    assert start(tp_size=2).hit(prompt(200, 1)) == 192


def test_a_hit_from_the_directory_after_both_have_restarted(start, server):
    start().ask(prompt(200))
    server.stop()
    server.start()
    engine = start()
    assert engine.hit(prompt(200)) == 192
    assert (stats(server.socket).disk_hits, engine.counts["loads_within_step"]) == (3, 0)


def test_a_tier_that_is_slower_than_recomputing_is_declined(start):
    engine = start(settings={"prefill_tokens_per_second": 1e15})
    engine.ask(prompt(200))
    for _ in range(3):
        engine.flush()
        cached = engine.ask(prompt(200)).cached
    assert (cached, engine.counts["declined_tokens"] % 192) == (0, 0)
    assert engine.counts["declined_tokens"]


def test_a_bf16_cache_is_compressed(start, server):
    engine = start(dtype="bfloat16")
    engine.ask([*prompt(256), 3])
    from_tree = engine.ask(prompt(257))
    engine.flush()
    assert engine.ask(prompt(257)) == from_tree
    figures = stats(server.socket)
    assert figures.stored_encoded_bytes < 0.8 * figures.stored_bytes


def test_the_prompts_log_probabilities_limit_a_hit(start):
    engine = start()
    engine.ask(prompt(200))
    engine.flush()
    assert engine.hit(prompt(200), logprob_start_len=140) == 128


def note_unsent_steps(scheduler):
    """Lets the hit in only beside a step that decodes, and counts the results that wait while the host does."""

    def add(add, adder, request, **options):
        last = scheduler.last_batch
        is_early = request.rid == "hit" and not (last and last.forward_mode.is_decode())
        return scheduler.telpher._admission._pass_over(request) if is_early else add(adder, request, **options)

    def wait(wait, layer):
        if scheduler.telpher._loads.are_in_step():
            scheduler.unsent.add(len(scheduler.result_queue))
        wait(layer)

    scheduler.unsent = set()
    intercept(scheduler.get_prefill_adder_class(), "add_one_req", add)
    intercept(scheduler.telpher.layer_done_counter, "wait_until", wait)


@pytest.mark.parametrize(("is_mixed", "unsent"), [(False, 0), (True, 1)])
def test_the_last_steps_tokens_go_before_a_load_unless_steps_are_mixed(start, is_mixed, unsent):
    engine = start(enable_mixed_chunk=is_mixed)
    engine.force("within")
    right, other = engine.ask(prompt(200)), engine.recompute(prompt(10, 1))
    engine.flush()
    engine.inside(note_unsent_steps)
    # It ends with the last step, when the hit's has been scheduled.
    stopping = {"temperature": 0, "max_new_tokens": 9, "stop_token_ids": other.tokens[1:2]}
    # SGLang mixes no steps that return log-probabilities.
    hit = request(prompt(200), rid="hit", return_logprob=False)
    engine.send(hit, request(prompt(10, 1), sampling_params=stopping, return_logprob=False))
    answer, stopped = (output["output_ids"] for output in engine.end())
    assert stopped == other.tokens[:2]
    if not ON_GPU:
        assert answer == right.tokens
    engine.settle()
    assert (engine.inside(lambda own: own.unsent), engine.counts["loads_within_step"]) == ({unsent}, 1)


@pytest.mark.parametrize("way", [*WAYS, None])
@pytest.mark.parametrize("kind", ["llama", "long window"])
def test_a_crowd_that_does_not_fit(start, models, kind, way):
    engine = start(models(kind), max_total_tokens=1024, chunked_prefill_size=128, swa_full_tokens_ratio=1)
    crowd = [request(prompt(200, user % 5) + prompt(7 * user, 100 + user), 1 + 3 * user) for user in range(1, 13)]
    engine.send(*(one | {"cache_salt": str(number)} for number, one in enumerate(crowd)))
    right = engine.answers()
    if way:
        engine.force(way)
    else:
        # Each lookup's answer then comes in a later step.
        engine.inside(lambda _: patience.set_deadlines(patience.STEP, seconds=0))
    for _ in range(2):
        engine.flush()
        engine.send(*crowd)
        cached = [answer.check(own) for answer, own in zip(engine.answers(), right, strict=True)]
    assert min(cached) >= 192
    assert engine.counts["failed_loads"] == 0
