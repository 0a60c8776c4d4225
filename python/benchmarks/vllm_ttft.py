"""Compares Telpher in a real vLLM with vLLM's own offload, and with a device that has room for everything.

The engines run one after another, with vLLM's default compilation and graphs.
A lone hit has to give the answer of a hit in vLLM's prefix cache, to the last bit of its log-probability.
"""

import argparse
import asyncio
import statistics
import tempfile
from collections import defaultdict

from llama import FULL, config_of
from vllm_engines import ON_DEVICE, Engine, contenders, telpher_server
from vllm_workloads import Workloads

RANDOM_LLAMA = "random-llama-8b"
WORKLOADS = ("first_token", "crowd", "mixed")

# Each row's figures for each engine.
Table = dict[str, dict[str, list[float]]]


async def measure(options: argparse.Namespace, model: str) -> Table:
    table: Table = defaultdict(lambda: defaultdict(list))
    answers: dict[tuple[int, int], tuple[int, float]] = {}
    common = {"max_model_len": options.tokens * 9 // 8 + 1, "enforce_eager": options.eager}
    with telpher_server(options.ram_gib) as ours:
        for name, arguments in contenders(ours, options.ram_gib, options.device_gib).items():
            async with Engine(model, options.model == RANDOM_LLAMA, **common, **arguments) as engine:
                workloads = Workloads(engine, options.tokens, name != ON_DEVICE, answers)
                for workload in options.only:
                    # The first round warms up, and fills the crowd's cache.
                    _, *rounds = [await getattr(workloads, workload)(number) for number in range(options.rounds + 1)]
                    for figures in rounds:
                        for row, figure in figures.items():
                            table[row][name].append(figure)
    if len(set(answers.values())) != len(answers):
        raise SystemExit("the answers do not depend on the prompts, so they check nothing")
    return table


def show(table: Table) -> None:
    for row, engines in table.items():
        print(row)
        for name, figures in engines.items():
            median, limit = statistics.median(figures), statistics.median(engines[ON_DEVICE])
            print(f"{name:>22}: {median:8.1f}, from {min(figures):.1f} to {max(figures):.1f}; {median / limit:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=RANDOM_LLAMA, help="the default has random weights, and needs no download")
    parser.add_argument("--tokens", type=int, default=16384, help="that a hit loads; the other lengths follow")
    parser.add_argument("--ram-gib", type=int, default=40, help="for each offload, and for the device of the limit")
    parser.add_argument("--device-gib", type=float, default=12, help="of KV on the device of each offload")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--eager", action="store_true", help="turns compilation and graphs off")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.tokens <= 0 or options.tokens % 256:
        parser.error("--tokens has to be a positive multiple of 256")
    if options.rounds <= 0:
        parser.error("--rounds has to be positive")
    with tempfile.TemporaryDirectory() as folder:
        if is_random := options.model == RANDOM_LLAMA:
            config_of(FULL).save_pretrained(folder)
        table = asyncio.run(measure(options, folder if is_random else options.model))
    print(f"The median of {options.rounds} rounds, their range, and its ratio to having {ON_DEVICE}:")
    show(table)


if __name__ == "__main__":
    main()
