"""A real vLLM gives the same tokens from a loaded cache as from a computed one."""

import json

import pytest
from servers import chunk_files, damage, started_socket, stats, stop_started
from support import run
from transformers import AutoTokenizer

import telpher

from .served import serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its heads can be halved.
GPT2 = "openai-community/gpt2"
# The answer is in the first chunk, so it cannot come out right without that chunk's bytes.
PROMPT = (
    "The secret password is: purple elephant seven.\n"
    + "".join(f"On day {day} the harbour was calm, and {day * 7 % 31} ships came in.\n" for day in range(52))
    + "The secret password is:"
)


def assert_same(got, first, loaded):
    (tokens, logprobs, cached), (first_tokens, first_logprobs, first_cached) = got, first
    assert (first_cached, cached) == (0, loaded)
    assert tokens == first_tokens
    assert logprobs == pytest.approx(first_logprobs, abs=1e-3)


def test_restarts_and_a_damaged_file(cache_dir, capfd):
    settings = {"dir": str(cache_dir), "ram": "256MiB"}
    with serve(SMOL, settings) as vllm:
        first = vllm.complete(PROMPT)
        assert "purple elephant seven" in AutoTokenizer.from_pretrained(SMOL).decode(first[0])

    with serve(SMOL, settings) as vllm:
        assert_same(vllm.complete(PROMPT), first, loaded=896)
        assert vllm.metric("vllm:telpher_loaded_tokens_total") == 896
        assert stats(started_socket(cache_dir)).disk_hits == 0

    stop_started(cache_dir)
    files = chunk_files(cache_dir)
    assert len(files) == 4
    damage(files[1])
    # This engine times a prefill, and a load that a busy machine has slowed must not be declined.
    with serve(SMOL, settings | {"prefill_tokens_per_second": 1}) as vllm:
        tokens, logprobs, _ = vllm.complete(PROMPT)
        assert_same((tokens, logprobs, 0), first, loaded=0)
        assert vllm.metric("vllm:telpher_failed_loads_total") == 1
        assert stats(started_socket(cache_dir)).corrupt_parts == 1
        assert json.loads(vllm.fetch("/reset_prefix_cache", {}))["success"]
        assert_same(vllm.complete(PROMPT), first, loaded=896)

        run(telpher.command_path(), "store", "rm", cache_dir, SMOL, "--all")
        assert json.loads(vllm.fetch("/reset_prefix_cache", {}))["success"]
        assert_same(vllm.complete(PROMPT), first, loaded=0)

        capfd.readouterr()
        assert json.loads(vllm.fetch("/reset_prefix_cache?reset_external=true", {}))["success"]
        assert "what it stored before remains" in "".join(capfd.readouterr())


def test_two_ranks(cache_dir):
    settings = {"shared_storage_path": str(cache_dir), "max_staging_memory_gb": 0.25, "threads_per_gpu": "2"}
    with serve(GPT2, settings, "--tensor-parallel-size=2") as vllm:
        first = vllm.complete(PROMPT)
    stop_started(cache_dir)
    assert len(chunk_files(cache_dir)) == 6
    with serve(GPT2, settings, "--tensor-parallel-size=2") as vllm:
        assert_same(vllm.complete(PROMPT), first, loaded=768)
