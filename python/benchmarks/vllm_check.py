"""Times what the check of the weights costs decoding, in vLLM with its default compilation and graphs.

First every step is made to have a check, or the samples that a step takes between checks, to show the cost of one.
Then users decode and their chunks are stored, as in service, with the check and without it.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cache_server import telpher_server
from llama import FULL, config_of
from vllm import LLM, SamplingParams
from vllm_engines import connector

import telpher
from telpher.connector.candidates import Check
from telpher.connector.witness import Look
from telpher.vllm._messages import Orders
from telpher.vllm._worker import WorkerSide

CHUNK_TOKENS = 256
FORCED_STEPS = 200
FORCED = {"nothing": Orders(), "a check": Orders(check=Check(-1, 0)), "taking samples": Orders(glance=True)}


class Extension:
    """Methods that vLLM adds to its worker."""

    telpher_sides: Any

    def give_every_step(self, name: str) -> None:
        [side] = self.telpher_sides
        side.end_step = lambda _: WorkerSide.end_step(side, FORCED[name])

    def serve_as_usual(self, checked: bool) -> None:
        [side] = self.telpher_sides
        watch, self._calls = side._watch, []
        for owner, name in (side, "end_step"), (watch, "start"), (watch, "glance"):
            vars(owner).pop(name, None)
        if checked:
            watch.start, watch.glance = self._timed(watch.start), self._timed(watch.glance)
        else:
            watch.start, watch.glance = lambda check: watch._looks.append((check, Look([]), 0)), lambda: None

    def _timed(self, method: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: object) -> None:
            began = time.perf_counter()
            method(*arguments)
            self._calls.append((method.__name__, time.perf_counter() - began))

        return timed

    def take_calls(self) -> list[tuple[str, float]]:
        calls, self._calls = self._calls, []
        return calls

    def time_reading_all(self) -> float:
        began = time.perf_counter()
        if self.telpher_sides[0].read_weights().changed_epochs:
            raise SystemExit("the check saw a change where there was none")
        return time.perf_counter() - began


def start(model: str | None, folder: str, **arguments: Any) -> LLM:
    if not model:
        config_of(FULL).save_pretrained(folder)
        arguments["load_format"] = "dummy"
    arguments["worker_extension_cls"] = f"{Path(__file__).stem}.Extension"
    return LLM(model or folder, dtype="bfloat16", skip_tokenizer_init=True, max_model_len=2048, **arguments)


def decode(llm: LLM, lengths: list[int], steps: int, may_store: bool) -> float:
    """Returns the seconds for new prompts of these lengths."""
    prompts = [{"prompt_token_ids": random.choices(range(4, 256), k=length)} for length in lengths]
    params = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, detokenize=False)
    params.extra_args = None if may_store else {"kv_transfer_params": {"max_offload_tokens": 0}}
    began = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began


def time_one(llm: LLM, users: int, rounds: int) -> None:
    def step_seconds(name: str) -> float:
        llm.collective_rpc("give_every_step", args=(name,))
        # The scheduler's own orders are ignored, so a chunk would wait for its check for ever.
        return decode(llm, [1] * users, FORCED_STEPS, may_store=False) / FORCED_STEPS

    step_seconds("a check")
    names = list(FORCED)
    runs = [{name: step_seconds(name) for name in names[:: 1 if number % 2 else -1]} for number in range(rounds)]
    step = statistics.median(run["nothing"] for run in runs)
    print(f"{users} decoding: a step takes {1e3 * step:.3f} ms")
    for name in names[1:]:
        added = [1e6 * (run[name] - run["nothing"]) for run in runs]
        cost = statistics.median(added)
        print(f"  {name} adds {cost:.1f} µs ({cost / step / 1e6:.2%}; from {min(added):.1f} to {max(added):.1f} µs)")


def stored_bytes(socket: Path) -> int:
    with telpher.Cache(server=socket) as cache:
        return cache.stats().stored_bytes


def time_service(llm: LLM, users: int, rounds: int, socket: Path) -> None:
    # As in service, each user's chunks end in steps of their own.
    lengths, steps = [8 + user * (CHUNK_TOKENS - 8) // users for user in range(users)], 2 * CHUNK_TOKENS
    seconds: dict[bool, list[float]] = {False: [], True: []}
    calls = []
    for number in range(rounds + 1):
        for checked in (False, True) if number % 2 else (True, False):
            llm.collective_rpc("serve_as_usual", args=(checked,))
            before = stored_bytes(socket)
            taken, [made] = decode(llm, lengths, steps, may_store=True), llm.collective_rpc("take_calls")
            if stored_bytes(socket) == before:
                raise SystemExit("nothing was stored, so this is not the engine in service")
            if number:
                seconds[checked].append(taken)
                calls += made
    without, having = (users * steps / statistics.median(seconds[checked]) for checked in (False, True))
    losses = [1 - plain / checked for plain, checked in zip(seconds[False], seconds[True], strict=True)]
    checks, busy = sum(name == "start" for name, _ in calls), sum(taken for _, taken in calls)
    print(f"  in service: {without:.1f} tokens a second without the check, and {having:.1f} with it")
    print(f"  it loses {statistics.median(losses):.2%} (from {min(losses):.2%} to {max(losses):.2%})")
    print(f"  {checks} checks and {len(calls) - checks} samplings in {rounds * steps} steps", end=" ")
    print(f"kept the worker's host busy for {busy / sum(seconds[True]):.3%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="the default has Llama 3.1 8B's shape and random weights")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--eager", action="store_true", help="turns compilation and graphs off")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    if min(options.rounds, *options.users) <= 0:
        parser.error("--rounds and --users have to be positive")
    with tempfile.TemporaryDirectory() as folder, telpher_server(ram_gib=4) as socket:
        llm = start(options.model, folder, kv_transfer_config=connector(socket), enforce_eager=options.eager)
        for users in options.users:
            time_one(llm, users, options.rounds)
            time_service(llm, users, options.rounds, socket)
        seconds = statistics.median(llm.collective_rpc("time_reading_all")[0] for _ in range(options.rounds))
        print(f"Reading every weight, as at a reset, takes {1e3 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
