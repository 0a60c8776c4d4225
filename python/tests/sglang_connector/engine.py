"""A real SGLang, in processes of its own: it kills its caller when it fails."""

import multiprocessing
import os
import random
import secrets
import signal
import time
from contextlib import suppress
from typing import NamedTuple

import dill
import pytest
import torch
from support import PATIENCE, ROOT, eventually

ON_GPU = "SGLANG_USE_CPU_ENGINE" not in os.environ
_START_SECONDS = 900
# CUDA does not outlast a fork.
_PROCESSES = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
# A fork server takes over no sys.path for what it imports in advance.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "python/tests"), os.environ.get("PYTHONPATH")]))
_PROCESSES.set_forkserver_preload([f"{__package__}.inside"])
_DEVICE = (
    {"dtype": "bfloat16", "cuda_graph_max_bs_decode": 8, "cuda_graph_max_bs_prefill": 512}
    if ON_GPU
    else {"dtype": "float32", "device": "cpu", "attention_backend": "torch_native"}
)


def linker_arguments(settings):
    config = {"linker": "TelpherLinker", "linker_module_path": "telpher.sglang", "linker_extra_config": settings}
    return {"unified_cache_external_linker_backend": "dynamic", "unified_cache_external_linker_config": config}


def prompt(tokens, seed=0):
    dice = random.Random(seed)
    return [dice.randrange(4, 500) for _ in range(tokens)]


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    cached: int

    def check(self, right):
        """In bfloat16, only an answer from as many cached tokens is the same."""
        if not ON_GPU or self.cached == right.cached:
            assert self.tokens == right.tokens
            assert self.logprobs == pytest.approx(right.logprobs, abs=2e-3)
        return self.cached


def request(tokens, new=4, **fields):
    sampling = {"temperature": 0, "max_new_tokens": new, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True} | fields


def answer_of(output):
    details = output["meta_info"]
    assert details["finish_reason"]["type"] == "length", details["finish_reason"]
    logprobs = [entry[0] for entry in details.get("input_token_logprobs", [])[1:] + details["output_token_logprobs"]]
    return Answer(output["output_ids"], logprobs, details["cached_tokens"])


def _serve(*arguments):
    from .inside import serve

    serve(*arguments)


def _generate(engine, requests):
    import asyncio

    from sglang.srt.managers.io_struct import GenerateReqInput

    async def generate(fields):
        return await anext(engine.tokenizer_manager.generate_request(GenerateReqInput(**fields), None))

    async def together():
        return await asyncio.gather(*map(generate, requests))

    return engine.loop.run_until_complete(together())


def _spoil_slots(scheduler):
    """A load that writes nothing must not find the right bytes there."""
    with torch.inference_mode():
        for pool in scheduler.telpher._link.pools:
            for tensor in pool.tensors:
                tensor.fill_(3)


class Engine:
    def __init__(self, model, settings, folder, variables=(), prepare=lambda: None, **arguments):
        if ON_GPU and arguments.get("tp_size", 1) > torch.cuda.device_count():
            pytest.skip("each rank needs a GPU")
        folder.mkdir()
        self._log = folder / "log"
        self._log.touch()
        arguments = {
            **{"model_path": str(model), "host": "127.0.0.1", "max_total_tokens": 4096, "context_length": 2048},
            **{"skip_tokenizer_init": True, "log_level": "info", "enable_unified_cache_external_linker": True},
            "max_running_requests": 16,
            **_DEVICE | linker_arguments(settings) | arguments,
        }
        self._pipe, theirs = _PROCESSES.Pipe()
        self._ranks, ranks = zip(*(_PROCESSES.Pipe() for _ in range(arguments.get("tp_size", 1))), strict=True)
        self._process = _PROCESSES.Process(
            target=_serve, args=(theirs, ranks, folder, dict(variables), dill.dumps(prepare), not ON_GPU, arguments)
        )
        self._process.start()
        try:
            self._receive(self._pipe, _START_SECONDS)
        except BaseException:
            self.close()
            raise

    def log(self):
        return self._log.read_text()

    def _last_words(self):
        return "\n".join(line[:500] for line in self.log().splitlines()[-14:])

    def _receive(self, pipe, seconds=3 * PATIENCE):
        deadline = time.monotonic() + seconds
        while not pipe.poll(0.05):
            if not self._process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"SGLang has failed, or hangs:\n{self._last_words()}")
        try:
            succeeded, result = pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"SGLang has failed:\n{self._last_words()}") from None
        assert succeeded, result
        return result

    def begin(self, function):
        """Gives SGLang's Engine to a function, whose result end() returns."""
        self._pipe.send_bytes(dill.dumps(function))

    def end(self):
        return self._receive(self._pipe)

    def call(self, function):
        self.begin(function)
        return self.end()

    def inside(self, function, rank=0):
        """Gives a rank's Scheduler to a function."""
        self._ranks[rank].send_bytes(dill.dumps(function))
        return self._receive(self._ranks[rank])

    def everywhere(self, function):
        return [self.inside(function, rank) for rank in range(len(self._ranks))]

    @property
    def counts(self):
        return self.inside(lambda scheduler: scheduler.counts)

    @property
    def identity(self):
        return self.inside(lambda scheduler: scheduler.telpher._link.split.whole)

    def force(self, way):
        """Makes every hit in RAM load one way."""
        from telpher.connector.ways import Timetable, Way

        self.everywhere(lambda _: setattr(Timetable, "forced", Way(way)))

    def send(self, *requests):
        self.begin(lambda engine: _generate(engine, requests))

    def answers(self):
        answers = list(map(answer_of, self.end()))
        self.settle()
        return answers

    def ask(self, tokens, new=4, **fields):
        self.send(request(tokens, new, **fields))
        return self.answers()[0]

    def settle(self):
        eventually(lambda: self.inside(lambda own: own.is_fully_idle() and not own.telpher._stores))

    def recompute(self, tokens, new=4, **fields):
        """Returns the answer that owes nothing to a cache."""
        answer = self.ask(tokens, new, **fields | {"cache_salt": secrets.token_hex()})
        assert answer.cached == 0
        return answer

    def hit(self, tokens, new=4, **fields):
        """Checks the answer, and returns how many of the prompt's tokens were not computed."""
        return self.ask(tokens, new, **fields).check(self.recompute(tokens, new, **fields))

    def flush(self):
        self.settle()
        assert self.call(lambda engine: engine.flush_cache().success)
        self.everywhere(_spoil_slots)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
