"""Times the first token in a real vLLM: recomputed, from its own caches, and from Telpher's RAM tier.

Every hit has to give the answer of a hit in vLLM's prefix cache, to the last bit of its log-probability.
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llama import FULL, config_of
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform

import telpher

RANDOM_LLAMA = "random-llama-8b"
# Shorter than any block, so that every kind of hit leaves just these to compute.
QUESTION = list(range(1000, 1008))


class Extension:
    """Methods that vLLM adds to its worker."""

    model_runner: Any

    def wipe(self) -> None:
        for pages in self.model_runner.kv_caches:
            pages.zero_()

    def randomize(self) -> None:
        """vLLM's dummy weights are so small that the answer would not depend on the prompt."""
        torch.manual_seed(0)
        for weights in self.model_runner.model.parameters():
            weights.data.normal_(0, 0.02) if weights.dim() > 1 else weights.data.fill_(1)


class Answer(NamedTuple):
    token: int
    logprob: float
    cached_tokens: int


def start(model: str, is_random: bool, tokens: int, **arguments: Any) -> LLM:
    # Three engines share a GPU.
    on_gpu = {"dtype": "bfloat16", "gpu_memory_utilization": 0.25}
    arguments |= {"dtype": "float32"} if current_platform.is_cpu() else on_gpu
    llm = LLM(
        model,
        load_format="dummy" if is_random else "auto",
        skip_tokenizer_init=True,
        max_model_len=tokens + len(QUESTION) + 1,
        max_num_seqs=1,
        enforce_eager=True,
        kv_cache_memory_bytes=max(1 << 28, tokens << 18),
        worker_extension_cls=f"{Path(__file__).stem}.Extension",
        **arguments,
    )
    if is_random:
        llm.collective_rpc("randomize")
    return llm


def first_token(llm: LLM, prompt: list[int]) -> tuple[float, Answer]:
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, detokenize=False)
    # The last request's store must not count against this one.
    time.sleep(0.5)
    began = time.perf_counter()
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    [token], [logprobs] = result.outputs[0].token_ids, result.outputs[0].logprobs
    return seconds, Answer(token, logprobs[token].logprob, result.num_cached_tokens)


def forget(llm: LLM) -> None:
    """Leaves the engine as if the prompt had been evicted from the device."""
    time.sleep(0.5)
    if not llm.reset_prefix_cache():
        raise SystemExit("a store still holds its blocks after 0.5 s")
    llm.collective_rpc("wipe")


def measure(engines: dict[str, LLM], tokens: int, rounds: int) -> None:
    """The first engine has no connector, and keeps the prompt on its device."""
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    answers: list[Answer] = []
    for seed in range(rounds + 1):
        prompt = random.Random(seed).choices(range(1000, 30000), k=tokens) + QUESTION
        for place, (name, llm) in enumerate(engines.items()):
            miss_seconds, miss = first_token(llm, prompt)
            if place:
                forget(llm)
            hit_seconds, hit = first_token(llm, prompt)
            if not place:
                answers.append(hit)
            if miss.cached_tokens or hit.cached_tokens != tokens or hit != answers[-1]:
                raise SystemExit(f"{name} gave {miss} and then {hit}, and vLLM's prefix cache {answers[-1]}")
            seconds[name, "miss"].append(miss_seconds)
            seconds[name, "hit"].append(hit_seconds)
    if len(set(answers)) != len(answers):
        raise SystemExit("the answers do not depend on the prompts, so they check nothing")
    print(f"First token after {tokens} tokens that a hit loads, and {len(QUESTION)} more, over {rounds} rounds:")
    for (name, outcome), (_warm_up, *samples) in seconds.items():
        low, middle, high = (1000 * pick(samples) for pick in (min, statistics.median, max))
        print(f"{name:>24} {outcome:4}: median {middle:6.1f} ms, from {low:.1f} to {high:.1f}")


def contenders(socket: Path, ram_gib: int) -> dict[str, dict[str, Any]]:
    ours = KVTransferConfig(
        kv_connector="TelpherConnector",
        kv_connector_module_path="telpher.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"server": str(socket), "weights": "the benchmark's"},
    )
    arguments = {"prefix cache on the device": {}, "Telpher": {"kv_transfer_config": ours}}
    if not current_platform.is_cpu():
        arguments["vLLM's offload to RAM"] = {"kv_offloading_size": ram_gib}
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help=f"{RANDOM_LLAMA} needs no download")
    parser.add_argument("--tokens", type=int, default=768, help="that a hit loads: a multiple of 256")
    parser.add_argument("--ram-gib", type=int, default=4, help="for each offloading cache")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.tokens <= 0 or options.tokens % 256:
        parser.error("--tokens has to be a positive multiple of 256")
    with tempfile.TemporaryDirectory() as folder:
        socket, model = Path(folder, "telpher.sock"), options.model
        if is_random := model == RANDOM_LLAMA:
            config_of(FULL).save_pretrained(model := str(Path(folder, "model")))
        command = [telpher.command_path(), "serve", f"--socket={socket}", f"--ram={options.ram_gib}GiB"]
        with subprocess.Popen(command) as server:
            try:
                engines = {
                    name: start(model, is_random, options.tokens, **arguments)
                    for name, arguments in contenders(socket, options.ram_gib).items()
                }
                measure(engines, options.tokens, options.rounds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
