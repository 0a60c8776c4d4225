"""Whatever befalls a load or a store costs a recompute, and fails no request."""

import patience
import pytest
from servers import chunk_files, damage, freeze, stats
from support import eventually

from telpher.connector.hooks import intercept

from .engine import prompt, request


def lose_next_load(scheduler):
    """Gives its last chunk a key that the cache lacks."""
    from dataclasses import replace

    worker = scheduler.telpher._link.worker

    def load(load, chunks, **options):
        del worker.load
        return load([*chunks[:-1], replace(chunks[-1], key=b"?" * 32)], **options)

    intercept(worker, "load", load)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"disable_overlap_schedule": True, "page_size": 16}),
        ("llama", {"tp_size": 2, "enable_mixed_chunk": True, "chunked_prefill_size": 64}),
        ("window", {"chunked_prefill_size": 64}),
    ],
)
def test_a_load_that_fails_on_one_rank(start, models, kind, options):
    engine = start(models(kind), **options)
    cases = [(way, rest, new) for way in ("within", "before") for rest, new in ((1, 1), (10, 5), (150, 3))]
    for seed, (way, rest, new) in enumerate(cases):
        engine.force(way)
        tokens = prompt(128, seed) + prompt(rest, 50)
        right = engine.recompute(tokens, new)
        engine.ask(tokens[:128])
        engine.flush()
        engine.inside(lose_next_load, options.get("tp_size", 1) - 1)
        assert engine.ask(tokens, new).check(right) == 0
        assert engine.counts["failed_loads"] == seed + 1
        assert engine.ask(tokens, new).check(right) >= 128, "the tree has the recomputed KV"


@pytest.mark.parametrize("overlap", [False, True])
def test_the_others_in_a_failed_loads_step(start, overlap):
    engine = start(disable_overlap_schedule=not overlap, enable_mixed_chunk=True)
    engine.force("within")
    crowd = [request(prompt(140, 1), 9), request(prompt(150, 2), 6), request(prompt(30, 3), 5, logprob_start_len=0)]
    engine.send(*crowd)
    right = engine.answers()
    engine.flush()
    engine.inside(lose_next_load)
    send_for_one_step(engine, *crowd)
    cached = [answer.check(own) for answer, own in zip(engine.answers(), right, strict=True)]
    assert (sorted(cached), engine.counts["failed_loads"]) == ([0, 0, 144], 1)


def send_for_one_step(engine, *requests):
    engine.call(pause("in_place"))
    engine.send(*requests)
    eventually(lambda: engine.inside(lambda scheduler: len(scheduler.waiting_queue)) == len(requests))
    engine.inside(lambda scheduler: setattr(scheduler, "_engine_paused", False))


def pause(mode):
    def pause(engine):
        from sglang.srt.managers.io_struct import PauseGenerationReqInput

        manager = engine.tokenizer_manager
        engine.loop.run_until_complete(manager.pause_generation(PauseGenerationReqInput(mode=mode)))
        # Only the scheduler stays paused, so that requests reach its queue.
        manager.is_pause = False

    return pause


def test_a_stream_shows_nothing_of_the_failed_step(start):
    engine = start()
    engine.force("within")
    right = engine.ask(prompt(200))
    engine.flush()
    engine.inside(lose_next_load)
    pieces = engine.call(
        lambda own: [[*out["output_ids"]] for out in own.generate(**request(prompt(200)), stream=True)]
    )
    assert pieces[-1] == right.tokens
    assert all(piece and piece == right.tokens[: len(piece)] for piece in pieces)
    assert engine.counts["failed_loads"] == 1


def test_a_damaged_file(start, server):
    engine = start()
    engine.ask(prompt(200))
    server.stop()
    damage(chunk_files(server.folder)[1])
    server.start()
    engine = start()
    assert engine.hit(prompt(200)) == 0
    assert (engine.counts["failed_loads"], stats(server.socket).corrupt_parts) == (1, 1)
    engine.flush()
    assert engine.hit(prompt(200)) == 192


def test_a_directory_without_room(start, server, tmp_path):
    server.stop()
    server.start(f"--dir={tmp_path / 'full'}", "--ram=2MiB", "--min-free=900TiB")
    engine = start()
    # These overfill the RAM in a GPU's bfloat16 too.
    for seed in range(12):
        engine.ask(prompt(200, seed))
    engine.flush()
    assert engine.hit(prompt(200)) < 192
    assert not chunk_files(tmp_path / "full")


def test_a_server_that_dies_and_comes_back(start, server):
    engine = start()
    engine.ask(prompt(200))
    engine.flush()
    server.kill()
    assert engine.hit(prompt(200)) == 0
    assert engine.counts["failed_stores"]
    server.start()

    def hits():
        engine.flush()
        return engine.ask(prompt(200)).cached == 192

    eventually(hits)


@pytest.mark.parametrize("way", ["within", "before"])
def test_a_server_that_is_stuck_once_it_has_been_asked(start, server, way):
    engine = start()
    engine.force(way)
    right = engine.ask(prompt(200))
    engine.flush()
    engine.inside(lambda scheduler, pid=server.pid: stop_server_at_load(scheduler, pid))
    engine.send(request(prompt(200)))
    [output] = engine.end()
    assert output["output_ids"] == right.tokens
    assert engine.counts["failed_loads"] == 1
    assert engine.call(lambda own: own.flush_cache().success)


def stop_server_at_load(scheduler, pid):
    patience.set_deadlines(*patience.SGLANG, seconds=0.5)

    def load(load, *arguments, **options):
        freeze(pid)
        return load(*arguments, **options)

    intercept(scheduler.telpher._link.worker, "load", load)


def hold_loads_back(scheduler):
    scheduler.telpher._loads.advance = lambda: None


def test_others_run_while_a_request_loads_and_an_abort_frees_its_slots(start):
    engine = start()
    engine.force("before")
    engine.ask(prompt(200))
    engine.flush()
    earlier = engine.counts["stored_bytes"]
    assert earlier
    engine.inside(hold_loads_back)
    engine.send(request(prompt(200), rid="loading"), request(prompt(30, 1), 8, rid="other"))
    eventually(lambda: engine.inside(lambda own: bool(own.telpher._loads) and own.counts["stored_bytes"] > earlier))

    def abort(scheduler):
        from sglang.srt.managers.io_struct import AbortReq

        scheduler.abort_request(AbortReq(rid="loading"))

    engine.inside(abort)
    assert [output["meta_info"]["finish_reason"]["type"] for output in engine.end()] == ["abort", "length"]
    engine.force("within")
    assert engine.hit(prompt(200)) == 192


def test_a_load_gives_way_to_the_last_request_that_decodes(start):
    engine = start(max_total_tokens=300)
    engine.force("before")
    engine.ask(prompt(200))
    right = engine.recompute(prompt(10, 1), 120)
    engine.flush()
    engine.inside(hold_loads_back)
    engine.inside(lambda own: intercept(own.telpher._loads, "cancel_all", lambda cancel: let_loads_go(own, cancel)))
    engine.inside(expect_short_answers)
    send_for_one_step(engine, request(prompt(10, 1), 120), request(prompt(200)))
    assert engine.answers()[0].tokens == right.tokens
    assert "Retract requests" not in engine.log()


def expect_short_answers(_):
    from sglang.srt.managers import schedule_policy

    schedule_policy.CLIP_MAX_NEW_TOKENS = 8


def let_loads_go(scheduler, cancel):
    if scheduler.telpher._loads:
        vars(scheduler.telpher._loads).pop("advance", None)
    cancel()


def test_a_layer_that_does_not_wait(start):
    engine = start()
    engine.force("within")
    right = engine.ask(prompt(200))
    engine.flush()
    engine.inside(
        lambda own: intercept(own.telpher.layer_done_counter, "wait_until", lambda wait, n: n == 1 or wait(n))
    )
    assert engine.ask(prompt(200)).check(right) == 0
    assert "Layer 1 did not wait" in engine.log()
    engine.flush()
    assert engine.ask(prompt(200)).check(right) == 192
