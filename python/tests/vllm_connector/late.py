"""Makes a worker's loads by layer as late as they may be: no layer arrives until something waits for it."""

import torch

import telpher


class LateJob:
    def __init__(self, side, chunks, results, fails):
        self._fails, self._is_done = fails, False
        self._results = [telpher.Result(telpher.CorruptError("a test's"), telpher.Tier.RAM)] if fails else results
        self._withheld = []
        for chunk in chunks:
            for tensor, layer in zip(side._pages.tensors[chunk.group], side._pages.layers[chunk.group], strict=True):
                self._withheld.append((layer, tensor, chunk.blocks, tensor[chunk.blocks]))
                # As any type of float, this is finite.
                tensor[chunk.blocks] = 0x3C
        self._waits = side.late_waits

    def wait_layer(self, layer, timeout=None):
        self._waits.append(layer)
        self._deliver(layer)

    @torch.inference_mode()
    def _deliver(self, last=1 << 16):
        for layer, tensor, blocks, pages in self._withheld:
            if layer <= last and not self._fails:
                tensor[blocks] = pages
        self._withheld = [entry for entry in self._withheld if entry[0] > last]

    def poll(self):
        return self._results if self._is_done else None

    def wait(self, timeout=None, check=True):
        self.cancel()
        return self._results

    def cancel(self):
        self._deliver()
        self._is_done = True


def make_late(worker, fails=False):
    """With fails, nothing ever arrives. The side's late_waits lists the layers that were waited for."""
    [side] = worker.telpher_sides
    side.late_waits = []

    def load(chunks, by_layer, **options):
        job = telpher.Worker.load(side._worker, chunks, by_layer=by_layer, **options)
        with torch.inference_mode():
            return LateJob(side, chunks, job.wait(check=False), fails) if by_layer else job

    side._worker.load = load


def make_punctual(worker):
    """Undoes make_late, and returns the layers that were waited for since."""
    [side] = worker.telpher_sides
    del side._worker.load
    return side.late_waits
