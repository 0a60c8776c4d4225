"""Times what the check of the weights adds to a decoding step, in vLLM with its default compilation and graphs.

Only a step with a job has the check. Here every step of every other run has it, so that the difference can be seen.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from llama import FULL, config_of
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm_engines import connector
from vllm_server import telpher_server

from telpher.vllm._messages import Check, Orders
from telpher.vllm._worker import WorkerSide

# Less than a chunk, so that nothing is stored.
STEPS = 200


class Extension:
    """Methods that vLLM adds to its worker."""

    telpher_sides: Any

    def check_every_step(self, wanted: bool) -> None:
        [side] = self.telpher_sides
        check = Check(-1, 0) if wanted else None
        side.end_step = lambda _: WorkerSide.end_step(side, Orders(check=check))

    def time_reading_all(self) -> float:
        began = time.perf_counter()
        if self.telpher_sides[0].read_weights().changed_epochs:
            raise SystemExit("the check saw a change where there was none")
        return time.perf_counter() - began


def start(folder: str, transfer: KVTransferConfig, **arguments: Any) -> LLM:
    config_of(FULL).save_pretrained(folder)
    arguments |= {"kv_transfer_config": transfer, "worker_extension_cls": f"{Path(__file__).stem}.Extension"}
    return LLM(folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True, **arguments)


def step_seconds(llm: LLM, users: int, checked: bool) -> float:
    llm.collective_rpc("check_every_step", args=(checked,))
    params = SamplingParams(max_tokens=STEPS, temperature=0, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    llm.generate([{"prompt_token_ids": [1000 + user]} for user in range(users)], params, use_tqdm=False)
    return (time.perf_counter() - began) / STEPS


def measure(llm: LLM, users: int, rounds: int) -> None:
    step_seconds(llm, users, checked=True)
    plain, added = [], []
    for number in range(rounds):
        order = (False, True) if number % 2 else (True, False)
        seconds = {checked: step_seconds(llm, users, checked) for checked in order}
        plain.append(seconds[False])
        added.append(seconds[True] - seconds[False])
    step, cost = statistics.median(plain), statistics.median(added)
    print(f"{users} decoding: a step takes {1e3 * step:.3f} ms, and a check adds {1e6 * cost:.1f} µs", end=" ")
    print(f"({cost / step:.2%}; from {1e6 * min(added):.1f} to {1e6 * max(added):.1f} µs over {rounds} rounds)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, telpher_server(ram_gib=1) as socket:
        llm = start(folder, connector(socket))
        for users in 1, 32:
            measure(llm, users, rounds)
        seconds = statistics.median(llm.collective_rpc("time_reading_all")[0] for _ in range(rounds))
        print(f"Reading every weight, as at a reset, takes {1e3 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
