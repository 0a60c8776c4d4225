"""Notices when tensors change, by reading them where they lie. It knows no engine."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# One sample is a granule, the widest element that PyTorch gathers.
_GRANULE = 16
_SAMPLES = 512


class Look:
    """A comparison that the device may still be making."""

    def __init__(self, alarms: Sequence[torch.Tensor], events: Sequence[Any] = ()) -> None:
        self._alarms = alarms
        self._events = events

    def is_done(self) -> bool:
        return all(event.query() for event in self._events)

    def saw_change(self) -> bool:
        for event in self._events:
            event.synchronize()
        return any(alarm.item() for alarm in self._alarms)


CHANGED = Look([torch.tensor(True, device="cpu")])


class Witness:
    """Remembers tensors without keeping them alive. Once it has seen a change, its every answer says so."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = _places(tensors)
        spans: dict[torch.device, set[range]] = defaultdict(set)
        for tensor in tensors:
            if tensor.numel() and tensor.data_ptr():
                spans[tensor.device].add(_span(tensor))
        self._memories = [_Memory(device, sorted(own, key=lambda span: span.start)) for device, own in spans.items()]
        self._digests = [memory.digest() for memory in self._memories]
        self._is_changed = False

    def look(self, tensors: Sequence[torch.Tensor], thorough: bool = False) -> Look:
        """Compares samples, after the work that the current stream holds. A thorough look reads every byte, at once."""
        # The old addresses may be gone, so nothing is read unless every tensor is where it was.
        self._is_changed = self._is_changed or _places(tensors) != self._places
        if thorough and not self._is_changed:
            self._is_changed = [memory.digest() for memory in self._memories] != self._digests
        if self._is_changed:
            return CHANGED
        events = [event for memory in self._memories if (event := memory.compare())]
        return Look([memory.alarm for memory in self._memories], events)


def _places(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [*map(torch.Tensor.data_ptr, tensors), *map(torch.Tensor.numel, tensors)]


def _span(tensor: torch.Tensor) -> range:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _view(address: int, size: int, device: torch.device) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class _Memory:
    """Views a device's addresses as one tensor, so that one gather reaches into every span."""

    def __init__(self, device: torch.device, spans: Sequence[range]) -> None:
        base = spans[0].start // _GRANULE * _GRANULE
        self._bytes = _view(base, -((base - max(span.stop for span in spans)) // _GRANULE) * _GRANULE, device)
        self._granules = self._bytes.view(torch.complex128)
        # The granules that lie wholly in each span. The bytes around those are all compared, one by one.
        self._insides: list[range] = []
        edges: list[int] = []
        for span in spans:
            start, stop = span.start - base, span.stop - base
            if inside := range(-(-start // _GRANULE), stop // _GRANULE):
                self._insides.append(inside)
                edges += [*range(start, inside.start * _GRANULE), *range(inside.stop * _GRANULE, stop)]
            else:
                edges += range(start, stop)
        dice = np.random.default_rng(0)
        picks = np.concatenate([np.empty(0, np.int64), *(_pick(inside, dice) for inside in self._insides)])
        self._picks = torch.from_numpy(picks).to(device)
        self._edges = torch.tensor(edges, dtype=torch.int64, device=device)
        self._now = torch.zeros(2 * len(picks) + -(-len(edges) // 8), dtype=torch.int64, device=device)
        self._picked = self._now[: 2 * len(picks)].view(torch.complex128)
        self._edge_bytes = self._now[2 * len(picks) :].view(torch.uint8)[: len(edges)]
        self._gather()
        self._first = self._now.clone()
        self._differs = torch.zeros_like(self._now, dtype=torch.bool)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # The GPU writes to it directly: a copy would queue behind a store's.
        self.alarm = torch.zeros(1, dtype=torch.bool, device="cpu", pin_memory=self._stream is not None)
        self._alarm = _view(self.alarm.data_ptr(), 1, device).view(torch.bool)

    def _gather(self) -> None:
        torch.take(self._granules, self._picks, out=self._picked)
        if len(self._edges):
            torch.take(self._bytes, self._edges, out=self._edge_bytes)

    def compare(self) -> Any:
        """Raises the alarm if a sample has changed. On a GPU that runs beside the model, until the returned event."""
        if self._stream is None:
            return self._compare()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with self._stream:
            self._compare()
        return self._stream.record_event()

    def _compare(self) -> None:
        self._gather()
        self._alarm.logical_or_(torch.ne(self._now, self._first, out=self._differs).any())

    def digest(self) -> bytes:
        """Sums each span by rows and by columns: words that trade places change one or the other."""
        digest = hashlib.sha256()
        for inside in self._insides:
            words = self._granules[inside.start : inside.stop].view(torch.int64)
            side = math.isqrt(len(words))
            square = words[: side * side].view(side, side)
            digest.update(torch.cat([square.sum(0), square.sum(1), words[side * side :]]).cpu().numpy())
        return digest.digest()

    def __del__(self) -> None:
        # PyTorch would give the buffers away under a comparison that still runs.
        if getattr(self, "_stream", None):
            self._stream.synchronize()  # type: ignore[union-attr, unused-ignore]


def _pick(granules: range, dice: np.random.Generator) -> Any:
    """Takes one granule at random from each of so many equal stretches, or all if there are fewer."""
    bounds = np.linspace(granules.start, granules.stop, min(_SAMPLES, len(granules)) + 1, dtype=np.int64)
    return dice.integers(bounds[:-1], bounds[1:])
