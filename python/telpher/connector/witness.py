"""Notices when tensors change, by reading them where they lie."""

import hashlib
import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

# One sample is a granule, the widest element that PyTorch gathers.
_GRANULE = 16
_SAMPLES = 512
# Samples wait to be compared, since each launch costs the host more than the GPU.
_MOST_ROUNDS, _MOST_WAITING_BYTES = 16, 8 << 20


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
        self._freed: list[object] = []
        self._storages = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]

    def glance(self) -> None:
        """Takes samples for the next look to compare. It does not notice a tensor that has been replaced."""
        if not (self._is_changed or self._freed):
            for memory in self._memories:
                memory.sample()

    def look(self, tensors: Sequence[torch.Tensor], thorough: bool = False) -> Look:
        """Compares samples, after the work that the current stream holds. A thorough look reads every byte, at once."""
        # The old addresses may be gone, so nothing is read unless every tensor is where it was.
        self._is_changed = self._is_changed or bool(self._freed) or _places(tensors) != self._places
        if thorough and not self._is_changed:
            self._is_changed = [memory.digest() for memory in self._memories] != self._digests
        if self._is_changed:
            return CHANGED
        events = [event for memory in self._memories if (event := memory.compare())]
        return Look([memory.alarm for memory in self._memories], events)


class Snapshot:
    """Has the buffers and hooks of some models. Steps may write to a buffer, so it is good only across a call."""

    def __init__(self, models: Sequence[torch.nn.Module]) -> None:
        self._hooks, self._buffers = _hooks_of(models), Witness(_buffers_of(models))

    def differs_from(self, models: Sequence[torch.nn.Module]) -> bool:
        return _hooks_of(models) != self._hooks or self._buffers.look(_buffers_of(models), thorough=True).saw_change()


def _hooks_of(models: Sequence[torch.nn.Module]) -> list[int]:
    modules = (module for model in models for module in model.modules())
    return [handle for module in modules for handle in (*module._forward_pre_hooks, *module._forward_hooks)]


def _buffers_of(models: Sequence[torch.nn.Module]) -> list[torch.Tensor]:
    buffers = (buffer for model in models for buffer in model.buffers())
    return [buffer for buffer in buffers if type(buffer) is torch.Tensor and buffer.layout == torch.strided]


def parameters_of(models: Sequence[torch.nn.Module]) -> list[Any]:
    """Walks the models afresh, since a module or a parameter may have been replaced. PyTorch's own walk is slow."""
    tensors: list[Any] = []
    modules, seen = list(models), set()
    for module in modules:
        if module is not None and module not in seen:
            seen.add(module)
            modules += module._modules.values()
            tensors += module._parameters.values()
    return tensors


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
        words = 2 * (len(picks) + -(-len(edges) // _GRANULE))
        rounds = max(1, min(_MOST_ROUNDS, _MOST_WAITING_BYTES // (8 * words)))
        self._samples = torch.zeros(rounds, words, dtype=torch.int64, device=device)
        self._picked = [row[: 2 * len(picks)].view(torch.complex128) for row in self._samples]
        self._edge_bytes = [row[2 * len(picks) :].view(torch.uint8)[: len(edges)] for row in self._samples if edges]
        self._gather(0)
        self._first = self._samples[0].clone()
        self._samples.copy_(self._first)
        self._differs = torch.zeros_like(self._samples, dtype=torch.bool)
        self._waiting = 0
        self._gpu = device if device.type == "cuda" else None
        # The GPU writes to it directly: a copy would queue behind a store's.
        self.alarm = torch.zeros(1, dtype=torch.bool, device="cpu", pin_memory=self._gpu is not None)
        self._alarm = _view(self.alarm.data_ptr(), 1, device).view(torch.bool)

    def _gather(self, row: int) -> None:
        torch.take(self._granules, self._picks, out=self._picked[row])
        if self._edge_bytes:
            torch.take(self._bytes, self._edges, out=self._edge_bytes[row])

    def sample(self) -> None:
        if self._waiting == len(self._picked):
            self._compare_waiting()
        self._gather(self._waiting)
        self._waiting += 1

    def compare(self) -> Any:
        """Raises the alarm if a sample, now or earlier, has differed. A GPU has done so at the returned event."""
        self.sample()
        self._compare_waiting()
        return self._gpu and torch.cuda.current_stream(self._gpu).record_event()

    def _compare_waiting(self) -> None:
        self._alarm.logical_or_(torch.ne(self._samples, self._first, out=self._differs).any())
        self._waiting = 0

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
        # PyTorch would give the alarm away under a comparison that still runs.
        if getattr(self, "_gpu", None):
            torch.cuda.synchronize(self._gpu)


def _pick(granules: range, dice: np.random.Generator) -> Any:
    """Takes one granule at random from each of so many equal stretches, or all if there are fewer."""
    bounds = np.linspace(granules.start, granules.stop, min(_SAMPLES, len(granules)) + 1, dtype=np.int64)
    return dice.integers(bounds[:-1], bounds[1:])
