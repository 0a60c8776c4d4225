"""A workload's pages, attached to a cache. The workloads are among those of `telpher bench offload`."""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

import telpher

CHUNK_BLOCKS = 16
ROW_ELEMENTS, SCALE_OCTAVES = 1024, 0.6


class Row(NamedTuple):
    name: str
    value: float
    unit: str
    baseline_name: str
    baseline: float


class Workload(NamedTuple):
    name: str
    tensors: int
    page_bytes: int
    blocks: int

    @property
    def bytes(self) -> int:
        return self.tensors * self.page_bytes * self.blocks


WORKLOADS = [
    Workload("8b-tp1", 64, 32 << 10, 1024),
    Workload("70b-tp8", 160, 4 << 10, 2048),
    Workload("cross-layer", 1, 2 << 20, 1024),
]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(device: torch.device, run: Callable[..., object], *arguments: object) -> float:
    synchronize(device)
    began = time.perf_counter()
    run(*arguments)
    synchronize(device)
    return time.perf_counter() - began


class Rig:
    """Half of the blocks, at random positions, hold random bytes. Loads go into the other half."""

    def __init__(self, cache: telpher.Cache, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        shape = (workload.tensors, 2 * workload.blocks, workload.page_bytes // 8)
        self.pool = torch.empty(shape, dtype=torch.int64, device=device).random_(-(1 << 63), None)
        order = random.Random(1).sample(range(2 * workload.blocks), 2 * workload.blocks)
        self.sources, self.targets = order[: workload.blocks], order[workload.blocks :]
        group = telpher.Group([workload.page_bytes] * workload.tensors, CHUNK_BLOCKS)
        identity = telpher.Identity(model=workload.name, data_type="bfloat16", groups=[group])
        self.cache, self.worker = cache, cache.namespace(identity).attach(list(self.pool))
        self.worker.wait_ready()

    def fill_like_kv(self) -> None:
        """Replaces the random bytes with bf16 that compresses as KV does: normal, with a scale for each channel."""
        scales = torch.randn(ROW_ELEMENTS, device=self.device).mul(SCALE_OCTAVES).exp2().bfloat16()
        self.pool.view(torch.bfloat16).view(-1, ROW_ELEMENTS).normal_().mul_(scales)
        synchronize(self.device)
        self.store(self.new_prompt()[0])
        stats = self.cache.stats()
        if stats.ram_plain_bytes < 1.4 * stats.ram_bytes:
            raise SystemExit(f"{self.workload.name}: {stats.ram_plain_bytes} KV-like bytes took {stats.ram_bytes}")

    def new_prompt(self) -> tuple[list[telpher.Chunk], list[telpher.Chunk]]:
        """Returns the chunks to store and to load, under keys that the cache has not seen."""
        keys = [telpher.NO_KEY] + [os.urandom(32) for _ in range(self.workload.blocks // CHUNK_BLOCKS)]

        def chunks(blocks: list[int]) -> list[telpher.Chunk]:
            return [
                telpher.Chunk(key, blocks[i * CHUNK_BLOCKS : (i + 1) * CHUNK_BLOCKS], keys[i])
                for i, key in enumerate(keys[1:])
            ]

        return chunks(self.sources), chunks(self.targets)

    def store(self, chunks: list[telpher.Chunk], stream: object = None) -> None:
        self.worker.store(chunks, wait=True, stream=stream).wait()

    def load(self, chunks: list[telpher.Chunk], stream: object = None) -> None:
        self.worker.load(chunks, stream=stream).wait()

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Clears the target blocks, and afterwards demands the sources' bytes in them."""
        self.pool[:, self.targets] = 0
        synchronize(self.device)
        yield
        if not torch.equal(self.pool[:, self.targets], self.pool[:, self.sources]):
            raise SystemExit(f"{self.workload.name}: the loaded bytes differ from the stored ones")


@contextmanager
def open_rig(workload: Workload, device: torch.device) -> Iterator[Rig]:
    with telpher.Cache(ram_bytes=2 * workload.bytes) as cache:
        yield Rig(cache, workload, device)
