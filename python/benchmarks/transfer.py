"""Measures transfers from Python between two processes, and with --nixl beside NIXL's. The bytes are checked."""

import argparse
import fcntl
import json
import multiprocessing
import os
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from contenders import Contender, Mover, Nixl, Telpher

MIB = 1 << 20
PAGE_BYTES = 4096
PATIENCE = 30


class Case(NamedTuple):
    """Each of the requests in flight moves `count` descriptors of `size` bytes, in memory of its own."""

    name: str
    size: int
    in_flight: int
    count: int = 1

    @property
    def room(self) -> int:
        """Scattered descriptors take half of it."""
        return self.size * self.in_flight * self.count * (2 if self.count > 1 else 1)

    def offsets(self, seed: int) -> np.ndarray:
        if self.count == 1:
            return np.arange(self.in_flight)[:, None] * self.size
        places = np.random.default_rng(seed).permutation(self.room // self.size)[: self.in_flight * self.count]
        return places.reshape(self.in_flight, self.count) * self.size


def cases(section: str, quick: bool) -> list[Case]:
    if section == "gpu":
        count = 1000 if quick else 100_000
        return [
            Case(f"{op} {count} x 4 KiB{how}", PAGE_BYTES, 1, count)
            for how in ("", " by index", " by GPU index")
            for op in ("put", "get")
        ]
    sizes = [(1, 16), (4 if quick else 64, 2)]
    large = [Case(f"{op} {size} MiB", size * MIB, in_flight) for size, in_flight in sizes for op in ("put", "get")]
    return [*large, Case("get 8 B", 8, 1)]


def contenders(section: str, nixl: bool) -> list[Contender]:
    """NIXL runs under each setting that may help it, so that its best figure can be the one that counts."""
    threads = {"num_threads": "8", "split_batch_size": "8"}
    unguarded = {"ucx_error_handling_mode": "none"}
    if section == "tcp":
        plain = {"UCX_TLS": "tcp,cuda_copy"}  # Beside a GPU, NIXL insists on cuda_copy.
        segments = plain | {f"UCX_TCP_{side}_SEG_SIZE": "1M" for side in ("TX", "RX")}
        ours = [Telpher("telpher", "tcp"), Telpher("telpher, cleartext", "tcp", cleartext=True)]
        theirs = [
            Nixl("nixl", plain),
            Nixl("nixl, 1 MiB segments", segments),
            Nixl("nixl, and 8 threads", segments, threads),
        ]
    elif section == "shm":
        direct = {"UCX_TLS": "sm,tcp,cuda_copy"}
        ours = [Telpher("telpher", "shm")]
        theirs = [Nixl("nixl", direct, unguarded), Nixl("nixl, 8 threads", direct, unguarded | threads)]
    else:
        ipc = {"UCX_TLS": "cuda_ipc,cuda_copy,tcp", "NIXL_UCX_SGL_ENABLE": "1", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
        ours = [Telpher("telpher", "cuda-ipc")]
        theirs = [Nixl("nixl, scatter-gather", ipc, unguarded), Nixl("nixl, and 8 threads", ipc, unguarded | threads)]
    return [*ours, *theirs * nixl]


class Pattern:
    """Fills and checks one process's memory. Word i of a source holds a number that no other word does."""

    def __init__(self, memory: Any) -> None:
        self.on_gpu = not isinstance(memory, np.ndarray)
        self.arrays = sys.modules["torch"] if self.on_gpu else np
        self.words = memory.view(self.arrays.int64)
        self.where = {"device": memory.device} if self.on_gpu else {}

    def fill(self, case: Case, is_source: bool) -> None:
        count = case.room // 8
        self.words[:count] = self.arrays.arange(1, 1 + count, **self.where) if is_source else 0
        if self.on_gpu:
            self.arrays.cuda.synchronize()

    def has_arrived(self, case: Case, sources: np.ndarray, destinations: np.ndarray) -> bool:
        first, rows = (self.arrays.asarray(a.ravel(), **self.where) for a in (sources // 8, destinations // case.size))
        found = self.words[: case.room // 8].reshape(-1, case.size // 8)[rows]
        return bool((found == first[:, None] + self.arrays.arange(1, 1 + case.size // 8, **self.where)).all())


def keep_in_flight(movers: list[Mover], seconds: float) -> tuple[int, float, list[float]]:
    """Returns how many requests ended in what time, and how long each took."""
    began, times = time.perf_counter(), []
    flying = deque((start, time.perf_counter(), start()) for start in movers)
    while flying:
        start, posted, wait = flying.popleft()
        wait()
        times.append((now := time.perf_counter()) - posted)
        if now - began < seconds:
            flying.append((start, time.perf_counter(), start()))
    return len(times), time.perf_counter() - began, times


def play(contender: Contender, section: str, options: Any, other: Connection, results: Connection | None) -> None:
    """Is the initiator if it has somewhere to send results, and otherwise the target, which only fills and checks."""
    is_initiator = results is not None
    # Only after the fork, since asking starts CUDA.
    if section == "gpu" and not sys.modules["torch"].cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    chosen = cases(section, options.quick)
    pattern = Pattern(contender.open(max(case.room for case in chosen), section == "gpu", is_initiator))

    def meet(message: object = None) -> Any:
        other.send(message)
        return other.recv()

    contender.connect(meet(contender.card()))
    for case in chosen:
        is_get, here, there = case.name.startswith("get"), case.offsets(1), case.offsets(2)
        if results:
            index_room = case.room if case.name.endswith("index") else 0
            how = case.size, index_room, "GPU" in case.name
            movers = [contender.mover(is_get, *sides, *how) for sides in zip(here, there, strict=True)]
            keep_in_flight(movers, options.seconds / 4)
        meet()
        pattern.fill(case, is_source=is_get != is_initiator)
        meet()
        if results:
            count, elapsed, times = keep_in_flight(movers, options.seconds)
        meet()
        if not meet(is_get != is_initiator or pattern.has_arrived(case, *((there, here) if is_get else (here, there)))):
            raise SystemExit(f"{contender.name}: {case.name} moved wrong bytes")
        if results:
            rate = count * case.size * case.count / elapsed / 1e9
            row = {"section": section, "case": case.name, "in_flight": case.in_flight, "contender": contender.name}
            results.send(row | {"gb_per_s": rate, "p50_us": median(times) * 1e6})


def measure(contender: Contender, section: str, options: Any) -> Iterator[dict[str, Any]]:
    # Forked, since this process has imported what is slow to import, and has started neither library nor CUDA.
    context = multiprocessing.get_context("fork")
    (one, other), (results, sender) = context.Pipe(), context.Pipe(duplex=False)
    roles = (one, sender), (other, None)
    processes = [context.Process(target=play, args=(contender, section, options, *role)) for role in roles]
    for process in processes:
        process.start()
    try:
        for case in cases(section, options.quick):
            multiprocessing.connection.wait([results, *(process.sentinel for process in processes)], PATIENCE)
            if not results.poll(1):
                raise TimeoutError(f"{contender.name} did not finish {section} {case.name}")
            yield results.recv()
    finally:
        for process in processes:
            process.kill()
            process.join()


def isolate() -> None:
    """UCX listens on every interface and authenticates nobody, so it gets a network namespace with only loopback."""
    if "--isolated" not in sys.argv:
        os.execvp("unshare", ["unshare", "-rn" if os.getuid() else "-n", sys.executable, *sys.argv, "--isolated"])
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sh22x", b"lo", up))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tcp", "shm", "gpu"], default=["tcp", "shm"])
    parser.add_argument("--nixl", action="store_true", help="also run NIXL, from `pip install nixl`")
    parser.add_argument("--seconds", type=float, default=1, help="for each row")
    parser.add_argument("--quick", action="store_true", help="move less")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each row")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.nixl:
        isolate()
    if "gpu" in options.only or options.nixl:
        __import__("torch")
    line: Callable[..., str] = (
        "{section:4}{case:32}{in_flight:3} in flight  {contender:24}{gb_per_s:10.3f} GB/s{p50_us:12.1f} µs at p50"
    ).format
    failures = []
    for section in options.only:
        for contender in contenders(section, options.nixl):
            try:
                for row in measure(contender, section, options):
                    print(json.dumps(row) if options.json else line(**row), flush=True)
            except TimeoutError as error:
                failures.append(str(error))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
