"""A real vLLM in a process of its own, which a test drives call by call."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter
from typing import NamedTuple

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from .engine import PATIENT, transfer_config

SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 2048, "kv_cache_memory_bytes": 128 << 20, "max_num_seqs": 8}
ENGINE |= {"enforce_eager": True, "dtype": "float32"}
if not current_platform.is_cpu():
    ENGINE |= {"gpu_memory_utilization": 0.05, "attention_backend": "TRITON_ATTN"}

# Importing is most of what a small engine's start takes, but a process that has seen a GPU cannot fork.
PROCESSES = multiprocessing.get_context("forkserver" if current_platform.is_cpu() else "spawn")
PROCESSES.set_forkserver_preload([__name__, "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"])
_llm = None


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int

    def equals(self, other):
        return self.tokens == other.tokens and self.logprobs == pytest.approx(other.logprobs, abs=5e-3)


def save_model(folder, seed=0, kind="llama", **fields):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def random_prompt(seed, length=515):
    return torch.randint(4, 512, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class RealEngine:
    def __init__(
        self, model, settings, in_process=True, environment=None, beside=(), base=ENGINE, prepare=None, **arguments
    ):
        """prepare runs in the engine's process first, and base has the arguments that the others add to."""
        variables = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process)),
            "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
        }
        self._process = ProcessPoolExecutor(1, PROCESSES)
        arguments["kv_transfer_config"] = transfer_config(settings, beside, module=PATIENT)
        if prepare:
            self._process.submit(prepare).result()
        self.run(_start, str(model), variables | (environment or {}), base | arguments)

    def run(self, function, *arguments, **named):
        """Calls a function with the LLM, in its process."""
        return self._process.submit(_with_llm, function, arguments, named).result(900)

    def call(self, method, *arguments, **named):
        return self.run(_call, method, arguments, named)

    def ask(self, tokens, **options):
        """In one process, the request's stores have ended when it returns."""
        answer = self.run(ask, tokens, **options)
        self.run(_settle)
        return answer

    def truth(self, tokens, **options):
        """Returns the answer that owes nothing to any cache, and leaves nothing in Telpher's."""
        return self.ask(tokens, cache_salt=os.urandom(8).hex(), limits={"max_offload_tokens": 0}, **options)

    def close(self):
        if process := self._process:
            # A process that outlived a failed stop would hang the test run's exit.
            with process:
                self._process = None
                process.submit(_with_llm, _stop, (), {}).result(900)


def ask(llm, tokens, length=4, limits=None, adapter=None, **fields):
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
    params.extra_args = limits and {"kv_transfer_params": limits}
    [result] = llm.generate({"prompt_token_ids": tokens, **fields}, params, lora_request=adapter, use_tqdm=False)
    return answer_of(result)


def answer_of(result):
    [output] = result.outputs
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    return Answer(list(output.token_ids), logprobs, result.num_cached_tokens)


def _settle(llm):
    if executor := getattr(llm.llm_engine, "model_executor", None):
        executor.collective_rpc(_wait_for_stores)


def _wait_for_stores(worker):
    for store in (store for side in worker.telpher_sides for store in side._stores.values() if store.job):
        store.job.wait(check=False)


def _with_llm(function, arguments, named):
    return function(_llm, *arguments, **named)


def _start(_, model, environment, arguments):
    global _llm
    os.environ.update(environment)
    _llm = LLM(model, **arguments)


def _call(llm, method, arguments, named):
    return attrgetter(method)(llm)(*arguments, **named)


def _stop(llm):
    if llm:
        llm.llm_engine.engine_core.shutdown()
