"""What an offload costs a bf16 matrix product, and what the product costs the offload."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

import torch
from rig import Rig, Row, seconds

BATCH_PRODUCTS = 4
JOBS = 3
WARM_SECONDS, ALONE_SECONDS = 0.4, 0.15


class Product:
    def __init__(self, side: int, device: torch.device) -> None:
        self.a, self.b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
        self.expected = self.a @ self.b
        self.out = torch.empty_like(self.expected)

    def launch_batch(self) -> Callable[[], None]:
        """Returns the function that waits for the batch."""
        for _ in range(BATCH_PRODUCTS):
            torch.matmul(self.a, self.b, out=self.out)
        return torch.cuda.current_stream().record_event().synchronize if self.a.is_cuda else lambda: None

    def beside(self, phases: list[Callable[[], None]]) -> list[tuple[float, float]]:
        """Keeps the device full while the phases run in turn. Returns the seconds of each, and of a product in it."""

        def run() -> list[float]:
            marks = [time.perf_counter()]
            for phase in phases:
                phase()
                marks.append(time.perf_counter())
            return marks

        self.out.zero_()
        ends = [time.perf_counter()]
        with ThreadPoolExecutor(1) as thread:
            wait, marks = self.launch_batch(), thread.submit(run)
            # A second batch is always queued, so the device never idles. The last ones end after the phases.
            while not marks.done() or ends[-1] < marks.result()[-1]:
                following = self.launch_batch()
                wait()
                ends.append(time.perf_counter())
                wait = following
        if not torch.equal(self.out, self.expected):
            raise SystemExit("the matrix product changed beside an offload")
        return [(end - start, product_seconds(ends, start, end)) for start, end in pairwise(marks.result())]


def product_seconds(ends: list[float], start: float, end: float) -> float:
    """The mean over the batches that lay wholly within a phase or, if there is none, over those that overlap it."""
    batches = list(pairwise(ends))
    chosen = [b - a for a, b in batches if start <= a and b <= end] or [
        b - a for a, b in batches if a < end and start < b
    ]
    return sum(chosen) / len(chosen) / BATCH_PRODUCTS


def dma_rates(rig: Rig) -> dict[str, float]:
    near = rig.pool.flatten()[: rig.workload.bytes // 8]
    near, far = near.clone(), torch.empty(near.shape, dtype=near.dtype, pin_memory=near.is_cuda)
    times = [(seconds(rig.device, far.copy_, near), seconds(rig.device, near.copy_, far)) for _ in range(4)][1:]
    if not torch.equal(near, rig.pool.flatten()[: len(near)]):
        raise SystemExit("the plain copy changed the bytes")
    return {kind: rig.workload.bytes / 1e9 / median(t[i] for t in times) for i, kind in enumerate(("store", "load"))}


def one_round(rig: Rig, product: Product) -> dict[str, tuple[float, float, float]]:
    """Returns for each direction its rate, and a product's seconds beside it and on either side of it.

    The clocks drift with power, so the product never stops, and each offload is compared with its neighbours.
    """
    # On the product's stream, each job would first wait for the queued products.
    idle = torch.cuda.Stream() if rig.device.type == "cuda" else None
    prompts = [rig.new_prompt() for _ in range(JOBS)]

    def alone() -> None:
        time.sleep(ALONE_SECONDS)

    def store() -> None:
        for sources, _ in prompts:
            rig.store(sources, idle)

    def load() -> None:
        for _ in prompts:
            rig.load(prompts[-1][1], idle)

    with rig.checked():
        phases = product.beside([lambda: time.sleep(WARM_SECONDS), alone, store, alone, load, alone])
    return {
        kind: (JOBS * rig.workload.bytes / 1e9 / phases[i][0], phases[i][1], (phases[i - 1][1] + phases[i + 1][1]) / 2)
        for kind, i in (("store", 2), ("load", 4))
    }


def overlap(rig: Rig, side: int, rounds: int) -> Iterator[Row]:
    rig.fill_like_kv()
    product, dma, name = Product(side, rig.device), dma_rates(rig), f"{rig.workload.name}, KV-like"
    measured = [one_round(rig, product) for _ in range(rounds)]
    for kind in "store", "load":
        samples = [sample[kind] for sample in measured]
        _, beside, alone = sorted(samples, key=lambda sample: sample[1] / sample[2])[rounds // 2]
        rate = median(sample[0] for sample in samples)
        yield Row(f"product beside {kind} {name}", beside * 1e3, "ms", "the product alone", alone * 1e3)
        yield Row(f"{kind} beside product {name}", rate, "GB/s", "one pinned copy, with no product", dma[kind])
