"""Measures Telpher from Python. Each row has a baseline from the same run, and the moved bytes are checked."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
from overlap import overlap
from rig import CHUNK_BLOCKS, WORKLOADS, Rig, Row, Workload, open_rig, seconds

import telpher

SECTIONS = ["rates", "submit", "resume", "overlap"]


def go_rates(device: torch.device, workload: Workload, quick: bool) -> dict[str, float]:
    name = str(device) if device.type == "cuda" else "host"
    command = [telpher.command_path(), "bench", "offload", "--only", "arena", "--workload", workload.name, "--json"]
    command += ["--data", "random", "--device", name, *["--quick"] * quick]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return {row["name"]: row["value"] for row in json.loads(done.stdout)["rows"]}


def rates(rig: Rig, go: dict[str, float], rounds: int) -> Iterator[Row]:
    times = []
    for _ in range(1 + rounds):
        sources, targets = rig.new_prompt()
        with rig.checked():
            times.append((seconds(rig.device, rig.store, sources), seconds(rig.device, rig.load, targets)))
    for kind, column in zip(("store", "load"), zip(*times[1:], strict=True), strict=True):
        name = f"arena {kind} {rig.workload.name}"
        yield Row(name, rig.workload.bytes / 1e9 / median(column), "GB/s", "the same from Go", go[name])


def submit_twice(start: Callable[..., telpher.Job], chunks: list[telpher.Chunk]) -> tuple[float, float, float]:
    """Returns the seconds of two submits in a row, and of the first one's job."""
    began = time.perf_counter()
    first = start(chunks)
    between = time.perf_counter()
    second = start(chunks)
    ended = time.perf_counter()
    first.wait()
    whole = time.perf_counter() - began
    second.wait()
    return between - began, ended - between, whole


def submit(rig: Rig, rounds: int) -> Iterator[Row]:
    """Times the call from a list of Chunks to the Job. After a wait, the core is cold and Go's threads are asleep."""
    stores, loads = [], []
    for _ in range(rounds):
        with rig.checked():
            sources, targets = rig.new_prompt()
            stores.append(submit_twice(rig.worker.store, sources))
            loads.append(submit_twice(rig.worker.load, targets))
    for kind, samples in ("store", stores), ("load", loads):
        cold, warm, whole = (median(column) * 1e6 for column in zip(*samples, strict=True))
        for when, value in ("after a wait", cold), ("after a submit", warm):
            yield Row(f"submit {rig.workload.blocks} blocks to {kind}, {when}", value, "µs", "the whole job", whole)


def measure(sections: list[str], device: torch.device, quick: bool) -> Iterator[Row]:
    workloads = [w._replace(blocks=max(CHUNK_BLOCKS, w.blocks // 64)) if quick else w for w in WORKLOADS]
    for workload in workloads if "rates" in sections else []:
        go = go_rates(device, workload, quick)
        with open_rig(workload, device) as rig:
            yield from rates(rig, go, 2 if quick else 7)
    if "submit" in sections:
        with open_rig(workloads[0], device) as rig:
            yield from submit(rig, 2 if quick else 21)
    if "resume" in sections:
        from llama import resume  # Only this section needs Transformers.

        yield from resume(device, quick, 1 if quick else 3)
    for workload in workloads if "overlap" in sections else []:
        with open_rig(workload, device) as rig:
            yield from overlap(rig, 64 if quick else 8192, 1 if quick else 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--quick", action="store_true", help="use small sizes, whose figures show little")
    parser.add_argument("--json", action="store_true", help="print one document, as `telpher bench` does")
    args = parser.parse_args()

    name = "CPU"
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device.index or 0)
        name = torch.cuda.get_device_name()
    table, rows = sys.stderr if args.json else sys.stdout, []
    print(f"{name:46}{'value':>10}{'baseline':>16}{'ratio':>8}  baseline is", file=table)
    for row in measure(args.only, args.device, args.quick):
        figures = f"{row.value:10.2f} {row.unit:5}{row.baseline:10.2f}{row.value / row.baseline:8.3f}"
        print(f"{row.name:46}{figures}  {row.baseline_name}", file=table, flush=True)
        rows.append(row._asdict())
    if args.json:
        print(json.dumps({"device": name, "rows": rows}))


if __name__ == "__main__":
    main()
