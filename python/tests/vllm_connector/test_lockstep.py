"""Under external_launcher each rank has a scheduler. Whatever befalls one of them, all schedule the same steps."""

import pickle
import random
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.lora.request import LoRARequest

from .engine import prompt
from .layers import FULL, SHORT_WINDOW


class Launch:
    """Runs a program for each of two ranks. They take turns, since vLLM keeps its state in globals."""

    def __init__(self, start, servers):
        self._start, self._servers = start, servers
        self._turn, self._barrier = threading.Lock(), threading.Barrier(2, timeout=60)
        self._own, self._words = threading.local(), [None, None]
        self.exchanges = 0

    def all_gather(self, word):
        self._words[self._own.rank] = pickle.dumps(word)
        self.exchanges += 1
        self.meet()
        words = list(map(pickle.loads, self._words))
        self.meet()
        return self._own.rank, words

    def meet(self):
        self._turn.release()
        try:
            self._barrier.wait()
        finally:
            self._turn.acquire()

    def start(self, **options):
        rank = self._own.rank
        options["settings"] = {"server": str(self._servers[rank].socket)} | options.get("settings", {})
        engine = self._start(
            tensor_parallel_size=2, only_rank=rank, in_process=True, adjust=launch_externally, **options
        )
        engine._numbers = iter(lambda: secrets.token_hex(4), None)
        execute = engine._execute

        def execute_together(step):
            # Real ranks meet in every forward pass, and would hang there on different batches.
            own = [(engine.scheduler.requests[name].num_tokens, n) for name, n in step.num_scheduled_tokens.items()]
            assert self.all_gather(own)[1] == [own, own]
            self.exchanges -= 1
            return execute(step)

        engine._execute = execute_together
        return engine

    def __call__(self, program):
        def run(rank):
            self._own.rank = rank
            with self._turn:
                try:
                    return program(self, rank)
                except BaseException:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(2) as threads:
            runs = [threads.submit(run, rank) for rank in range(2)]
        runs.sort(key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
        first, second = (run.result() for run in runs)
        assert first == second
        return first


def launch_externally(config):
    config.parallel_config.distributed_executor_backend = "external_launcher"


@pytest.fixture
def launch(start, server, other_server, monkeypatch):
    """Each rank is on a host of its own."""
    launch = Launch(start, [server, other_server])
    monkeypatch.setattr("telpher.vllm._lockstep._all_gather", launch.all_gather)
    return launch


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, SHORT_WINDOW)], ids=["full", "two groups"])
def test_a_crowd(launch, other_server, layers, overlap):
    def program(launch, rank):
        engine, dice, requests = launch.start(layers=layers, overlap=overlap, blocks=80), random.Random(0), []
        for number in range(24):
            requests.append(engine.add(prompt(dice.randrange(70, 300), dice.randrange(4)), dice.randrange(1, 20)))
            for _ in range(dice.randrange(6)):
                engine.step()
            if dice.random() < 0.2:
                engine.abort_requests([dice.choice(requests).request_id])
            if number % 6 == 5:
                engine.drain()
                assert engine.scheduler.reset_prefix_cache()
            if number == 11 and rank:
                other_server.lose_all()
        engine.drain()
        return engine.counts["loads"], engine.counts["failed_loads"]

    assert min(launch(program)) > 0


@pytest.mark.parametrize("stuck", range(2))
def test_one_ranks_server_is_stuck(launch, server, other_server, monkeypatch, stuck):
    def program(launch, rank):
        engine = launch.start()
        engine.ask(prompt(200))
        assert engine.scheduler.reset_prefix_cache()
        if rank == stuck:
            monkeypatch.setattr("telpher.connector.pulse._STUCK_SECONDS", 0.5)
            (server, other_server)[rank].pause()
        launch.meet()
        return engine.ask(prompt(200)), engine.scheduler.reset_prefix_cache()

    assert launch(program) == (0, True)
    other_server.resume()


@pytest.mark.parametrize("trained", range(2))
def test_one_ranks_call_moves_all_to_the_same_private_keys(launch, trained):
    def change_one_weight(worker):
        worker.model.weight.data[100, 100] += 1

    def program(launch, rank):
        engine, hits = launch.start(enable_prefix_caching=False), []
        engine.ask(prompt(200))
        if rank == trained:
            engine.collective_rpc(change_one_weight)
        engine.weights += b" trained"
        hits += [engine.ask(prompt(200)) for _ in range(3)]
        return hits[0], hits[-1]

    assert launch(program) == (0, 192)


def test_an_adapter_that_one_rank_cannot_name(launch, tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "adapter_model.bin").write_bytes(b"weights")

    def program(launch, rank):
        engine = launch.start(enable_prefix_caching=False)
        return [engine.ask(prompt(200), lora_request=LoRARequest("a", 1, str(tmp_path / str(rank)))) for _ in range(2)]

    assert launch(program) == [0, 0]


def test_decoding_needs_no_word_between_schedulers(launch):
    def program(launch, rank):
        engine = launch.start()
        request = engine.add(prompt(10), 50)
        engine.run_until(lambda: request.num_output_tokens == 5)
        before = launch.exchanges
        engine.run_until(lambda: request.num_output_tokens == 45)
        return launch.exchanges - before < 4

    assert launch(program)


def test_settings_that_differ_are_refused(launch):
    with pytest.raises(ValueError, match=r"same offload_prompt_only on every rank, and found \[False, True\]"):
        launch(lambda launch, rank: launch.start(settings={"offload_prompt_only": bool(rank)}))


def test_other_connectors_are_refused(launch):
    with pytest.raises(ValueError, match="MultiConnector under the external_launcher executor, since"):
        launch(lambda launch, rank: launch.start(beside=[None]))
