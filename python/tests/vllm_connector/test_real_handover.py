"""vLLM's own proxies, unchanged, in front of a real prefill engine and a real decode engine."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from support import eventually, free_port
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from .real import random_prompt, save_model
from .served import Served, serve

# .ci/install-vllm keeps them, from vLLM's source package.
PROXIES = Path(sys.prefix, "share/vllm-proxies")
# They end inside a block, also after two steps of prefill, with a block and with a chunk.
LENGTHS = {"disagg_proxy_multiturn.py": (490, 777), "toy_proxy_server.py": (384, 512)}


@contextmanager
def proxy(name, prefill, decode):
    port = free_port()
    command = [sys.executable, PROXIES / name, "--host=127.0.0.1", f"--port={port}"]
    for role, engine in ("prefiller", prefill), ("decoder", decode):
        command += [f"--{role}-host=127.0.0.1", f"--{role}-port={engine.port}"]
    with subprocess.Popen(command) as process:
        try:
            served = Served(port)
            served.wait_for(process, "/health" if "multiturn" in name else "/healthcheck")
            yield served
        finally:
            process.kill()


def stream(served, prompt, **fields):
    """Returns the greedy answer's tokens and their log-probabilities."""
    body = {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "stream": True}
    lines = served.fetch("/v1/completions", body | {"logprobs": 0, "return_token_ids": True} | fields).splitlines()
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines if line.startswith("data: {")]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]
    return [token for choice in choices for token in choice["token_ids"]], logprobs


def test_vllms_proxies(tmp_path, server):
    if not PROXIES.is_dir():
        pytest.skip("this environment is not .ci/install-vllm's")
    model, settings = save_model(tmp_path / "model"), {"server": str(server.socket)}
    save_tokenizer(model)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        flags = [("--max-num-batched-tokens=512",), ("--tensor-parallel-size=2",)]
        prefill, decode = threads.map(lambda own: stack.enter_context(serve(model, settings, *own)), flags)
        for name, lengths in LENGTHS.items():
            front = stack.enter_context(proxy(name, prefill, decode))
            for length in lengths:
                prompt = random_prompt(length, length)
                tokens, logprobs = stream(front, prompt)
                true_tokens, true_logprobs = stream(decode, prompt, cache_salt=f"recomputed {length}")
                assert len(tokens) == 8
                assert (tokens, logprobs) == (true_tokens, pytest.approx(true_logprobs, abs=5e-3))
        lengths = [length for some in LENGTHS.values() for length in some]
        eventually(lambda: decode.metric("vllm:telpher_handovers_received_total") == len(lengths))
        assert prefill.metric("vllm:telpher_handovers_sent_total") == len(lengths)
        assert decode.metric("vllm:external_prefix_cache_hits_total") == sum(length - 1 for length in lengths)
        assert decode.metric("vllm:telpher_failed_loads_total") == 0


def save_tokenizer(folder):
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(512)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
