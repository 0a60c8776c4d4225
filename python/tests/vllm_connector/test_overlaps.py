"""Steps that read a load while it runs. No layer arrives until it is waited for, so a wait that is left out shows."""

import itertools
import random
from types import SimpleNamespace

import pytest
from servers import stats
from support import eventually
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from telpher.connector.hooks import intercept
from telpher.connector.witness import Look, Witness
from telpher.vllm._layers import Gate

from .engine import prompt
from .late import LateJob, make_late, make_punctual
from .layers import FULL, LATENT, LONG_WINDOW, MAMBA, SHORT_WINDOW
from .rank import Rank
from .test_scheduling import speculate

WAYS = pytest.mark.parametrize("way", ["within", "joining"])
EVERY_WAY = pytest.mark.parametrize("way", ["before", "within", "joining"])
SCHEDULING = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
WORKERS = pytest.mark.parametrize("ranks", [1, 2], ids=["one in the scheduler's process", "two apart"])
CACHES = {"full": (FULL,) * 3, "latent": (LATENT,) * 2, "windows": (SHORT_WINDOW, FULL, LONG_WINDOW, FULL)}


@pytest.fixture
def late(start, force):
    """Returns a function that starts an engine with late loads, and a prompt of 200 tokens in the server's RAM."""

    def late(way, failing=(), make_rank=Rank, **options):
        start(**options).ask(prompt(200))
        force(way)
        engine = start(make_rank=make_rank, **options)
        for number, rank in enumerate(engine.ranks):
            make_late(rank, fails=number in failing)
        return engine

    return late


def rank_with(**attributes):
    return type("Special", (Rank,), attributes)


def ways_of(engine):
    return [engine.counts[name] for name in ("loads", "loads_within_step", "loads_joining_step")]


@SCHEDULING
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("way", "ways"), [("before", [1, 0, 0]), ("within", [1, 1, 0]), ("joining", [1, 0, 1])])
def test_each_way(late, start, way, ways, cache, overlap):
    options = {"layers": CACHES[cache], "tensor_parallel_size": 2}
    engine = late(way, overlap=overlap, **options)
    assert engine.ask(prompt(300), 3) == 192
    assert ways_of(engine) == ways
    count = len(CACHES[cache])
    assert make_punctual(engine.ranks[1]) == ([] if way == "before" else [*range(count + 1), count])
    assert engine.ask(prompt(300)) == 288, "vLLM's own cache has it all"
    assert start(**options).ask(prompt(300)) == 288, "what the step computed is stored"


@WAYS
@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC", "BLHNC", "BHLNC"])
def test_each_layout(late, way, layout):
    assert late(way, layout=layout).ask(prompt(200)) == 192


def test_a_request_of_one_step_leaves_its_blocks_to_vllm(late):
    engine = late("within")
    assert [engine.ask(prompt(220)) for _ in range(2)] == [192, 208]
    assert engine.counts["loads"] == 1


def test_an_idle_engine_takes_no_step_but_the_requests_own(late):
    engine = late(None)
    request = engine.add(prompt(200))
    engine.step()
    assert request.is_finished()
    assert ways_of(engine) == [1, 1, 0]


def test_a_busy_engine_goes_on_beside_a_long_load(late, start, monkeypatch):
    start().ask(prompt(200, seed=1))
    start().ask(prompt(200, seed=1))
    engine = late(None, settings={"prefill_tokens_per_second": 1e-3})
    clock = [0.0]
    monkeypatch.setattr("telpher.connector.ways.monotonic", lambda: clock[0])
    monkeypatch.setattr("telpher.connector.ways.Timetable._seconds", lambda *_: 0)
    decoder = engine.add(prompt(10), 50)
    request = engine.add(prompt(200))
    engine.run_until(lambda: decoder.num_output_tokens == 10)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    clock[0] = 1000
    engine.drain()
    assert ways_of(engine) == [1, 0, 1]


@SCHEDULING
def test_a_load_that_its_step_does_not_read_shares_the_check_of_that_steps_chunks(late, start, overlap):
    start().ask(prompt(200, seed=1))
    engine = late("joining", overlap=overlap)
    first = engine.add(prompt(300))
    engine.run_until(lambda: first.request_id in engine.scheduler.finished_recving_kv_req_ids)
    engine.add(prompt(200, seed=1))
    engine.drain()
    assert (ways_of(engine), engine.counts["weight_checks"]) == ([2, 0, 2], 2)


@pytest.mark.parametrize("left_out", [1, 3])
def test_these_tests_notice_a_wait_that_is_left_out(late, monkeypatch, left_out):
    engine, wait = late("within", layers=CACHES["full"]), Gate._wait
    monkeypatch.setattr(Gate, "_wait", lambda gate, layer: layer == left_out or wait(gate, layer))
    with pytest.raises(AssertionError, match="wrong token"):
        engine.ask(prompt(200))


@WAYS
def test_a_step_that_is_one_graph_waits_for_everything_first(late, way):
    engine = late(way, make_rank=rank_with(is_one_graph=True))
    assert engine.ask(prompt(200)) == 192
    assert make_punctual(engine.ranks[0]) == [2]


@WAYS
def test_a_layer_without_the_hook_is_loaded_first(late, way):
    engine = late(way, layers=CACHES["full"], make_rank=rank_with(unhooked=["model.layers.2.attn"]))
    assert engine.ask(prompt(200)) == 192
    assert engine.counts["failed_loads"] == 0


@WAYS
@SCHEDULING
def test_a_hook_that_fails_to_come_costs_one_load(late, start, warnings, way, overlap):
    start().ask(prompt(200, seed=1))
    engine = late(way, overlap=overlap, make_rank=rank_with(silent=["model.layers.1.attn"]))
    assert [engine.ask(prompt(200, seed), 3) for seed in (0, 1)] == [0, 192]
    assert any("model.layers.1.attn did not wait" in line for line in warnings)


@WAYS
@SCHEDULING
@pytest.mark.parametrize("cache", ["full", "windows"])
@pytest.mark.parametrize("step_tokens", [1024, 70], ids=["one step", "chunked"])
@WORKERS
def test_a_failed_load_leaves_nothing_wrong_behind(late, start, way, overlap, cache, step_tokens, ranks):
    options = {"layers": CACHES[cache], "tensor_parallel_size": ranks, "max_num_batched_tokens": step_tokens}
    engine = late(way, failing=[ranks - 1], overlap=overlap, **options)
    bystander = engine.add(prompt(20, seed=1), 12)
    # The second would take the first one's blocks from vLLM's prefix cache, if they were there.
    first, second = engine.add(prompt(300), 5), engine.add(prompt(330), 5, limits={"max_load_tokens": 0})
    engine.drain()
    assert [request.num_output_tokens for request in (bystander, first, second)] == [12, 5, 5]
    assert (bystander.num_preemptions, first.num_preemptions, second.num_preemptions) == (0, 1, 0)
    assert (engine.counts["loads"], engine.counts["failed_loads"]) == (0, 1)
    assert engine.ask(prompt(330)) == 320
    assert start(**options).ask(prompt(330)) == 320


@WAYS
@SCHEDULING
def test_a_failed_load_under_drafts(late, way, overlap):
    engine = late(way, failing=[0], overlap=overlap, adjust=speculate, make_rank=rank_with(has_drafter=True))
    assert engine.ask(prompt(200), 20) == 0


@WAYS
def test_a_request_that_is_aborted_in_the_step_of_a_failed_load(late, server, way):
    engine = late(way, failing=[0], overlap=True)
    request = engine.add(prompt(300), 5)
    engine.run_until(lambda: request.status == RequestStatus.RUNNING)
    engine.abort_requests([request.request_id])
    engine.drain()
    assert stats(server.socket).chunks == 3
    make_punctual(engine.ranks[0])
    assert engine.ask(prompt(300)) == 192


def test_a_request_that_is_aborted_as_it_joins_keeps_its_blocks_until_the_load_ends(late, server):
    engine = late("joining", blocks=40)
    pool, request = engine.scheduler.kv_cache_manager.block_pool, engine.add(prompt(200))
    engine.step()
    assert request.request_id in engine.scheduler.finished_recving_kv_req_ids
    engine.abort_requests([request.request_id])
    assert pool.get_num_free_blocks() == 39 - 12
    engine.drain()
    eventually(lambda: stats(server.socket).holds == 0)


def test_a_load_that_fails_while_its_request_waits_for_a_turn(late):
    engine = late("joining", failing=[0], max_num_batched_tokens=50, long_prefill_token_threshold=0)
    request = engine.add(prompt(200))
    engine.step()
    # This promotes the request, as a step does that then finds no room for it.
    assert engine.scheduler._handle_blocked_waiting_request(request)
    [load] = engine.ranks[0].telpher_sides[0]._overlapped.values()
    load.job.cancel()
    engine.collective_rpc(lambda _: None)
    engine.drain()
    assert (request.num_output_tokens, engine.computed[request.request_id]) == (1, 200)


@WAYS
def test_a_reset_under_a_step_that_loads(late, way):
    engine = late(way, overlap=True)
    request = engine.add(prompt(200), 5)
    engine.run_until(lambda: request.status == RequestStatus.RUNNING)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert request.num_output_tokens == 5


@SCHEDULING
@EVERY_WAY
def test_a_worker_in_the_schedulers_process_loads_while_the_step_is_scheduled(start, server, force, way, overlap):
    def execute_once_loaded(execute, step):
        eventually(lambda: stats(server.socket).loaded_bytes)
        return execute(step)

    start().ask(prompt(200))
    force(way)
    engine = start(overlap=overlap)
    request = engine.add(prompt(200))
    intercept(engine, "_execute", execute_once_loaded)
    engine.drain()
    assert (engine.computed[request.request_id], engine.counts["loads"]) == (8, 1)
    assert stats(server.socket).loaded_bytes == engine.counts["loaded_bytes"], "it is loaded once"


@WAYS
@pytest.mark.parametrize(("worker_apart", "launched"), [(True, 1), (False, 2)])
def test_only_a_worker_apart_waits_for_a_load_before_its_next_launch(late, monkeypatch, way, worker_apart, launched):
    engine, launches_so_far = late(way, overlap=True, worker_apart=worker_apart), []

    def wait(job, *_, **__):
        launches_so_far.append(engine.scheduler.sched_step_seq)
        job.cancel()

    monkeypatch.setattr(LateJob, "wait", wait)
    assert engine.ask(prompt(200), 3) == 192
    assert launches_so_far[0] == launched


@EVERY_WAY
def test_a_load_that_starts_ahead_of_its_step_waits_for_its_check(start, force, monkeypatch, way):
    start().ask(prompt(200))
    force(way)
    engine = start()
    engine.ask(prompt(10))
    engine.train()
    polls = itertools.count()
    monkeypatch.setattr(Look, "is_done", lambda _: next(polls) > 100)
    assert engine.ask(prompt(200)) == 0


@EVERY_WAY
@WORKERS
def test_a_step_that_is_lost_with_its_load(late, server, way, ranks):
    engine = late(way, tensor_parallel_size=ranks)
    engine.add(prompt(200))
    engine.scheduler.schedule()
    engine.lose_outputs()
    engine.drain()
    assert not engine.ranks[0].telpher_sides[0]._ahead, "its load could still write"
    eventually(lambda: stats(server.socket).holds == 0)
    assert engine.ask(prompt(200)) == 192


def test_a_step_that_vllm_makes_up_after_a_fault(start):
    engine = start()
    engine.scheduler.update_from_output(SchedulerOutput.make_empty(), ModelRunnerOutput(req_ids=[]))
    assert [engine.ask(prompt(200)), start().ask(prompt(200))] == [0, 192]


@WAYS
@WORKERS
def test_a_stuck_server_holds_a_step_up_only_briefly(start, server, force, monkeypatch, warnings, way, ranks):
    monkeypatch.setattr("telpher.connector.jobs._PATIENCE_SECONDS", 0.05)
    start(tensor_parallel_size=ranks).ask(prompt(200))
    force(way)
    engine = start(tensor_parallel_size=ranks)
    request = engine.add(prompt(200))
    engine.step(before_workers=server.pause)
    engine.run_until(request.is_finished)
    assert engine.computed[request.request_id] == 200
    assert any("gives up a load" in line for line in warnings)


@WAYS
def test_a_load_that_follows_a_long_step_is_not_given_up(late, monkeypatch, way):
    engine = late(way, overlap=True, adjust=speculate, make_rank=rank_with(has_drafter=True))
    # The device is busy with earlier work, for longer than any patience, until the host waits for that.
    idle, wait_layer = [], LateJob.wait_layer
    earlier_work = SimpleNamespace(query=lambda: bool(idle), synchronize=lambda: idle.append(True))

    def wait_behind_it(job, layer, timeout):
        if not idle:
            raise TimeoutError("the load has not begun")
        wait_layer(job, layer, timeout)

    monkeypatch.setattr(Witness, "look", lambda *_: Look([], [earlier_work]))
    monkeypatch.setattr(LateJob, "wait_layer", wait_behind_it)
    assert engine.ask(prompt(200)) == 192
    assert make_punctual(engine.ranks[0]) == [0, 1, 2, 2]


@pytest.mark.parametrize("case", ["recurrent", "beside another", "raises on NaNs", "on disk"])
def test_loads_that_always_come_before_the_step(start, server, force, monkeypatch, case):
    options = {"recurrent": {"layers": (FULL, MAMBA)}, "beside another": {"beside": (None,)}}.get(case, {})
    if case == "raises on NaNs":
        monkeypatch.setenv("VLLM_RAISE_ON_LOGIT_NANS", "1")
    start(**options).ask(prompt(200))
    if case == "on disk":
        server.stop()
        server.start()
    force("within")
    engine = start(**options)
    assert engine.ask(prompt(200)) == 192
    assert ways_of(engine) == [1, 0, 0]


@WAYS
def test_a_load_follows_the_zeroing_of_its_blocks(late, monkeypatch, way):
    monkeypatch.setattr("vllm.v1.kv_cache_interface.KVCacheConfig.has_mixed_precision_kv_cache", True)
    engine = late(way)
    assert engine.scheduler.needs_kv_cache_zeroing
    # Real loads, which would be over before the zeroing if they started with the step.
    make_punctual(engine.ranks[0])
    monkeypatch.setattr("telpher.vllm._worker.submit", lambda start, chunks: _ended(start(chunks)))
    assert engine.ask(prompt(200)) == 192


def _ended(job):
    job.wait(check=False)
    return job


@SCHEDULING
@pytest.mark.parametrize("cache", ["full", "windows"])
@WORKERS
@pytest.mark.parametrize("early", [0, 0.25], ids=["all late", "some end by themselves"])
def test_random_traffic_with_failures_in_little_room(start, server, force, monkeypatch, cache, overlap, ranks, early):
    def perhaps_end(job, poll=LateJob.poll):
        if endings.random() < early:
            job.cancel()
        return poll(job)

    dice, endings = random.Random(3), random.Random(4)
    monkeypatch.setattr(LateJob, "poll", perhaps_end)
    options = {"layers": CACHES[cache], "tensor_parallel_size": ranks, "max_num_batched_tokens": 100}
    engine = start(overlap=overlap, blocks=40 * len(set(map(id, CACHES[cache]))), **options)
    requests = []
    for _ in range(60):
        force(dice.choice(["before", "within", "joining"]))
        make_late(dice.choice(engine.ranks), fails=dice.random() < 0.25)
        requests.append(engine.add(prompt(dice.randrange(1, 330), dice.randrange(4)), dice.randrange(1, 8)))
        for _ in range(dice.randrange(8)):
            engine.step()
        if dice.random() < 0.25:
            engine.abort_requests([dice.choice(requests[-3:]).request_id])
        if dice.random() < 0.1:
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert all(engine.counts[name] for name in ("loads_within_step", "loads_joining_step", "failed_loads"))
    assert all(request.is_finished() and request.status != RequestStatus.FINISHED_ERROR for request in requests)
    eventually(lambda: stats(server.socket).holds == 0)
