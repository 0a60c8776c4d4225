"""Times the first token in a real vLLM: without a connector, on a miss, and on a hit in Telpher's RAM tier."""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

import telpher


def start(model: str, tokens: int, dtype: str, socket: Path | None) -> LLM:
    transfer = socket and KVTransferConfig(
        kv_connector="TelpherConnector",
        kv_connector_module_path="telpher.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"server": str(socket)},
    )
    # Without vLLM's own prefix cache, a repeated prompt is served as if it had been evicted from the device.
    return LLM(
        model,
        dtype=dtype,
        max_model_len=tokens + 1,
        max_num_seqs=1,
        enforce_eager=True,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=max(1 << 28, tokens << 18),
        kv_transfer_config=transfer,
    )


def first_token(llm: LLM, prompt: list[int]) -> tuple[float, int, int]:
    """Returns the seconds until the first token, that token, and how many of the prompt's tokens were loaded."""
    # The last request's store must not count against this one.
    time.sleep(0.5)
    began = time.perf_counter()
    [result] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return time.perf_counter() - began, result.outputs[0].token_ids[0], result.num_cached_tokens or 0


def measure(plain: LLM, cached: LLM, tokens: int, rounds: int) -> None:
    seconds: dict[str, list[float]] = {"no connector": [], "miss": [], "hit": []}
    for seed in range(rounds + 1):
        prompt = random.Random(seed).choices(range(1000, 30000), k=tokens)
        times, answers, loaded = zip(*(first_token(llm, prompt) for llm in (plain, cached, cached)), strict=True)
        if len(set(answers)) != 1 or loaded[:2] != (0, 0) or not loaded[2]:
            raise SystemExit(f"round {seed} gave the tokens {answers}, and loaded {loaded}")
        for taken, samples in zip(times, seconds.values(), strict=True):
            samples.append(taken)
    print(f"First token of {tokens} prompt tokens, of which a hit loads {loaded[2]}, over {rounds} rounds:")
    for name, (_warm_up, *samples) in seconds.items():
        low, middle, high = (1000 * pick(samples) for pick in (min, statistics.median, max))
        print(f"{name:>12}: median {middle:6.0f} ms, from {low:.0f} to {high:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=800)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "telpher.sock")
        with subprocess.Popen([telpher.command_path(), "serve", f"--socket={socket}"]) as server:
            try:
                plain, cached = (start(options.model, options.tokens, options.dtype, to) for to in (None, socket))
                measure(plain, cached, options.tokens, options.rounds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
