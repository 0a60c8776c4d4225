"""Times the first token of a prompt that one real vLLM prefills and another decodes, on one device.

This program is the proxy. vLLM's NIXL connector is timed beside Telpher if the package nixl is installed.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cache_server import telpher_server

TELPHER, NIXL = "Telpher", "NIXL"
ALONE, HANDED = "first token from the prefill engine alone", "first token through the hand-over"
FROM_RAM, ON_DEVICE = "first token after a hit in RAM", "first token after a hit on the device"
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NO_STORE = {"max_offload_tokens": 0}
# Every request starts from rest, with the stores of the last one over.
_REST_SECONDS = 0.5
# Four engines of the default model need this much. With less, the pairs take turns.
_SIDE_BY_SIDE_GIB = 110


def _call_here(function: str, *arguments: object) -> Any:
    return getattr(import_module("vllm_half"), function)(*arguments)


class Half(ProcessPoolExecutor):
    """Only its process imports vLLM, which takes long."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def call(self, function: str, *arguments: object) -> Future[Any]:
        return self.submit(_call_here, function, *arguments)

    def stop(self) -> None:
        with suppress(BrokenExecutor):
            self.call("stop")

    def ask(self, seed: object, params: dict[str, Any], rest: float = _REST_SECONDS) -> dict[str, Any]:
        time.sleep(rest)
        reply: dict[str, Any] = self.call("ask", seed, params).result()
        return reply


class Pair:
    def __init__(self, name: str, length: int) -> None:
        self.name = name
        self.prefill, self.decode = Half(), Half()
        self.milliseconds: dict[str, list[float]] = defaultdict(list)
        self.faults: list[str] = []
        self._length = length
        self._same_answers: list[bool] = []

    @contextmanager
    def started(self, options: argparse.Namespace, socket: Path | None) -> Iterator[list[Future[Any]]]:
        with ExitStack() as stack:
            # Beside the setting `weights`, the model's name is in the identity, so the two need one folder.
            folder, starts = stack.enter_context(tempfile.TemporaryDirectory()), []
            self.prefill.call("save_model", options, folder).result()
            for half in self.prefill, self.decode:
                starts.append(stack.enter_context(half).call("start", options, folder, socket, half is self.prefill))
                stack.callback(half.stop)
            yield starts

    def round(self, number: int) -> dict[str, float]:
        for half in self.prefill, self.decode:
            half.call("prepare", [("alone", number), number]).result()
        figures = {ALONE: _milliseconds(self.prefill.ask(("alone", number), NO_STORE))}
        first = self.prefill.ask(number, PREFILL)
        # With this, vLLM would report the prefill engine's hit in place of the decode engine's own.
        ticket = {name: value for name, value in first["params"].items() if name != "remote_prefill_cached_tokens"}
        second = self.decode.ask(number, ticket, rest=0)
        figures[HANDED] = 1e3 * (second["answered"] - first["asked"])
        if second["cached"] < self._length - 1:
            self.faults.append(f"only {second['cached']} tokens were handed over")
        self._same_answers.append(first["token"] == second["token"])
        if self.name == TELPHER:
            time.sleep(_REST_SECONDS)
            self.decode.call("empty_device").result()
            for row in FROM_RAM, ON_DEVICE:
                figures[row] = _milliseconds(hit := self.decode.ask(number, NO_STORE))
                if hit["cached"] < self._length - 256:
                    self.faults.append(f"the {row} had only {hit['cached']} tokens")
        return figures

    def run(self, starts: list[Future[Any]], rounds: int) -> None:
        """Round 0 only warms up."""
        for start in starts:
            start.result()
        for number in range(rounds + 1):
            figures = self.round(number)
            print(f"{self.name}, round {number}:", "; ".join(f"{r} {f:.1f}" for r, f in figures.items()), flush=True)
            for row, figure in figures.items() if number else ():
                self.milliseconds[row].append(figure)
        # Rounding may tip a close choice, but wrong KV would tip nearly all.
        if 2 * sum(self._same_answers) < len(self._same_answers):
            self.faults.append("the decode engine's first tokens are not the prefill engine's")

    def show(self) -> None:
        medians = {row: statistics.median(figures) for row, figures in self.milliseconds.items()}
        for row, figures in self.milliseconds.items():
            print(f"{self.name}, {row}: {medians[row]:.1f} ms, from {min(figures):.1f} to {max(figures):.1f}")
        if medians:
            print(f"{self.name}, added by the hand-over: {(added := medians[HANDED] - medians[ALONE]):.1f} ms")
        if FROM_RAM in medians:
            print(f"  over the {FROM_RAM}: {added / medians[FROM_RAM]:.2f}")
            load = medians[FROM_RAM] - medians[ON_DEVICE]
            print(f"  over the load alone, which is that less the {ON_DEVICE}, {load:.1f} ms: {added / load:.2f}")


def _milliseconds(reply: dict[str, Any]) -> float:
    return float(1e3 * (reply["answered"] - reply["asked"]))


def measure(pairs: list[Pair], options: argparse.Namespace, socket: Path) -> None:
    with ExitStack() as stack:
        starts = [
            stack.enter_context(pair.started(options, socket if pair.name == TELPHER else None)) for pair in pairs
        ]
        # An engine that is still starting would disturb the others' times.
        wait([start for own in starts for start in own])
        for pair, own in zip(pairs, starts, strict=True):
            try:
                pair.run(own, options.rounds)
            except Exception as error:
                traceback.print_exception(error)
                pair.faults.append(repr(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="takes a tiny model for one of Llama 3.1 8B's shape")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ram-gib", type=int, default=24)
    parser.add_argument("--device-gib", type=float, default=5, help="of KV on the device, for each engine")
    parser.add_argument("--eager", action="store_true", help="turns compilation and graphs off")
    parser.add_argument("--plain", action="store_true", help="turns Telpher's compression off")
    parser.add_argument("--no-nixl", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.tokens < 512 or options.rounds <= 0:
        parser.error("--tokens has to be at least 512, and --rounds positive")
    names = [TELPHER, NIXL] if find_spec("nixl") and not options.no_nixl else [TELPHER]
    pairs = [Pair(name, options.tokens) for name in names]
    # All of them import meanwhile.
    rooms = [half.call("device_gib") for pair in pairs for half in (pair.prefill, pair.decode)]
    with telpher_server(options.ram_gib) as socket:
        for together in [pairs] if (rooms[0].result() or 0) > _SIDE_BY_SIDE_GIB else [[pair] for pair in pairs]:
            measure(together, options, socket)
            for pair in together:
                pair.show()
    if NIXL not in names:
        print("NIXL's connector has not run")
    if faults := [f"{pair.name}: {fault}" for pair in pairs for fault in pair.faults]:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
