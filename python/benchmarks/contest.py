"""Runs the workloads on several set-ups of one engine, and compares their figures.

An engine's part is a module with the functions device_gib, start, run, outcome and stop, as vllm_contender has them.
"""

import argparse
import itertools
import multiprocessing
import statistics
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from cache_server import telpher_server

import telpher

ON_DEVICE, TELPHER, NO_CACHE = "all on the device", "Telpher", "no cache"
WORKLOADS = ("first_token", "crowd", "mixed")
# The default model's weights, graphs and activations.
_ENGINE_GIB = 20


@dataclass
class Results:
    # Each row's figures for each engine.
    table: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    faults: list[str] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def excusing(self, what: str) -> Iterator[None]:
        """One engine's failure fails the run only at its end, since the other figures still say something."""
        try:
            yield
        except Exception as error:
            traceback.print_exception(error)
            self.faults.append(f"{what}: {error!r}")


def _call_here(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(module), function)(*arguments)


class Contender(ProcessPoolExecutor):
    """Only its process imports the engine, which takes long."""

    def __init__(self, module: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._module = module

    def call(self, function: str, *arguments: object) -> Future[Any]:
        return self.submit(_call_here, self._module, function, *arguments)


def measure(module: str, rivals: list[str], options: argparse.Namespace, socket: Path, results: Results) -> None:
    on_device, own_offload, *others = rivals
    names = [name for name in (on_device, TELPHER, own_offload, *others) if name not in options.without]
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(Contender(module)) for name in names}
        room, *_ = [answer.result() for answer in [each.call("device_gib") for each in contenders.values()]]
        if room is None:
            contenders.pop(own_offload, None)
        needed_gib = sum(_ENGINE_GIB + (options.ram_gib if name == on_device else options.device_gib) for name in names)
        if not options.model and room and room > needed_gib:
            compete(contenders, options, socket, results)
        else:
            for name, contender in contenders.items():
                compete({name: contender}, options, socket, results)


def compete(contenders: dict[str, Contender], options: argparse.Namespace, socket: Path, results: Results) -> None:
    with ExitStack() as stack:
        starts = {}
        for place, (name, contender) in enumerate(contenders.items()):
            # The model's path is in the key of vLLM's compile cache, which engines that start in turn thus share.
            folder = str(socket.with_name(f"model-{place}"))
            starts[name] = contender.call("start", options, folder, name, socket)
            stack.callback(contender.shutdown)
            stack.callback(_stop, contender)
        started = {}
        for name, start in starts.items():
            with results.excusing(f"{name}, starting"):
                start.result()
                started[name] = contenders[name]
        for workload, number, name in itertools.product(options.only, range(options.rounds + 1), started):
            with results.excusing(f"{name}, {workload}, round {number}"):
                figures = started[name].call("run", workload, number).result()
                # A run that is cut short still leaves these.
                print(f"{name}, round {number}:", "; ".join(f"{r} {f:.1f}" for r, f in figures.items()), flush=True)
                for row, figure in figures.items() if number else ():
                    results.table[row][name].append(figure)
        for name, contender in started.items():
            with results.excusing(name):
                faults, counters = contender.call("outcome").result()
                results.faults += [f"{name}: {fault}" for fault in faults]
                results.counters |= counters


def _stop(contender: Contender) -> None:
    with suppress(BrokenExecutor):
        contender.call("stop")


def show(results: Results, rivals: list[str]) -> None:
    print("Each engine's median, and its range:")
    for row, engines in results.table.items():
        print(row)
        for name, figures in engines.items():
            print(f"{name:>22}: {statistics.median(figures):8.1f}, from {min(figures):.1f} to {max(figures):.1f}")
    print(f"{'Telpher, over':<48}" + "".join(f"{name:>20}" for name in rivals))
    for row, engines in results.table.items():
        medians = {name: statistics.median(figures) for name, figures in engines.items()}
        ratios = [f"{medians[TELPHER] / medians[n]:.2f}" if {n, TELPHER} <= {*medians} else "" for n in rivals]
        print(f"{row:<48}" + "".join(f"{ratio:>20}" for ratio in ratios))
    print("Telpher's counters:", ", ".join(f"{name} {value:g}" for name, value in results.counters.items()))


def parser_of(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model", help="the default has Llama 3.1 8B's shape and random weights, and needs no download"
    )
    parser.add_argument("--tokens", type=int, default=16384, help="that a hit loads; the other lengths follow")
    parser.add_argument("--ram-gib", type=int, default=40, help="for each offload, and for the device of the limit")
    parser.add_argument("--device-gib", type=float, default=12, help="of KV on the device of each offload")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--eager", action="store_true", help="turns compilation and graphs off")
    parser.add_argument("--plain", action="store_true", help="turns Telpher's compression off")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def main(parser: argparse.ArgumentParser, module: str, own_offload: str, *others: str) -> None:
    """own_offload names the engine's own, which needs a GPU. others are further set-ups, with an offload's device."""
    results, rivals = Results(), [ON_DEVICE, own_offload, *others]
    parser.add_argument("--without", nargs="+", choices=rivals, default=(), help="leaves these engines out")
    options = parser.parse_args()
    if options.tokens <= 0 or options.tokens % 256:
        parser.error("--tokens has to be a positive multiple of 256")
    if options.rounds <= 0:
        parser.error("--rounds has to be positive")
    with telpher_server(options.ram_gib) as socket:
        try:
            measure(module, rivals, options, socket, results)
        finally:
            show(results, rivals)
        with telpher.Cache(server=socket) as cache:
            stats = cache.stats()
    print(f"Its chunks are {stats.ram_plain_bytes / max(1, stats.ram_bytes):.2f} times smaller than the KV")
    if results.faults:
        raise SystemExit("\n".join(results.faults))
