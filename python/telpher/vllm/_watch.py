"""A worker's watch on its weights and adapters. It only reports: the scheduler draws the consequences."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from ..connector.candidates import Check
from ..connector.hooks import intercept
from ..connector.witness import CHANGED, Look, Snapshot, Witness
from ._checkpoints import Checkpoint
from ._internals import intercept_adapter_reads
from ._messages import AdapterRead, Report
from ._neighbours import Neighbours
from ._parameters import Parameters, models_of
from ._support import shares_experts


class Watch:
    """Compares the weights with those that its epoch began with. Epoch 0 has the weights of the engine's files."""

    def __init__(self, worker: Any, config: VllmConfig, weights: str, among_hosts: bool) -> None:
        self._worker = worker
        self._config = config
        self._among_hosts = among_hosts
        self._parameters = Parameters(worker, config.parallel_config.enable_eplb)
        self._neighbours = Neighbours(config, weights)
        self._looks: deque[tuple[Check, Look, float]] = deque()
        self._reads: list[AdapterRead] = []
        self._last_ended = -1
        self._is_asleep = False
        self._begin(0)
        intercept(worker, "sleep", self._note_sleep)
        intercept(worker, "wake_up", self._note_waking)
        intercept(worker.model_runner, "on_target_weights_replaced", self._note_replacement)
        if adapters := getattr(worker.model_runner, "lora_manager", None):
            intercept_adapter_reads(adapters, self._note_read)

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def _begin(self, epoch: int) -> None:
        self._epoch, self._were_replaced, self._must_read_all = epoch, False, False
        self._has_heard = self._has_told = False
        self._snapshot: Snapshot | None = None
        with gpu_sync_allowed():
            self._witness = Witness(self._parameters.now())

    def _move_to(self, epoch: int) -> None:
        """A new epoch takes the weights as they are, but the neighbours may still have keys for the earlier ones."""
        owes_word = shares_experts(self._config) and not self._has_told and self._look().saw_change()
        self._begin(epoch)
        if owes_word:
            self._neighbours.tell()

    def start(self, check: Check) -> None:
        self._must_read_all |= check.is_thorough
        if self._is_asleep:
            # There is nothing to read, and so nothing to vouch for.
            self._looks.append((check, CHANGED, 0))
            return
        if check.epoch != self._epoch:
            self._move_to(check.epoch)
        is_usual, began = not self._must_read_all, time.perf_counter()
        look = self._look()
        self._looks.append((check, look, time.perf_counter() - began if is_usual else 0))

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def glance(self) -> None:
        """What it sees, the next check reports."""
        if self._must_read_all:
            self._look()
        elif not self._were_replaced:
            self._witness.glance()

    def read_all(self, report: Report) -> None:
        """Leaves it to the next check if the weights are asleep."""
        self._must_read_all = True
        if not self._is_asleep and self._has_changed(self._look(), self._epoch):
            report.changed_epochs.add(self._epoch)

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def _look(self) -> Look:
        if self._were_replaced:
            return CHANGED
        if not self._must_read_all:
            return self._witness.look(self._parameters.now())
        self._must_read_all = False
        with gpu_sync_allowed():
            snapshot, self._snapshot = self._snapshot, None
            self._were_replaced = bool(snapshot and snapshot.differs_from(models_of(self._worker)))
            return CHANGED if self._were_replaced else self._witness.look(self._parameters.now(), thorough=True)

    def _has_changed(self, look: Look, epoch: int) -> bool:
        """Asks the neighbours only once the look has ended, and with it every step that it vouches for."""
        saw_change = look.saw_change()
        if epoch != self._epoch:
            # News must be kept for the epoch that it can still spoil.
            return saw_change
        if saw_change and not self._has_told:
            self._has_told = True
            self._neighbours.tell()
        self._has_heard = self._has_heard or self._neighbours.have_news()
        return saw_change or self._has_heard

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def take_snapshot(self) -> None:
        """The next reading of every byte compares it."""
        if self._snapshot is None and not self._is_asleep:
            with gpu_sync_allowed():
                self._snapshot = Snapshot(models_of(self._worker))

    def expect_write(self) -> None:
        """Engines that share experts cannot wait to hear what was written: their steps go on."""
        self._neighbours.tell()

    def has_ended(self, check: Check) -> bool:
        return check.number <= self._last_ended

    def collect(self, report: Report, wait_until: float = -math.inf) -> None:
        """Waits for the checks up to that number, and takes the later ones that have ended."""
        while self._looks and (self._looks[0][0].number <= wait_until or self._looks[0][1].is_done()):
            check, look, seconds = self._looks.popleft()
            report.check_seconds = max(report.check_seconds, seconds)
            report.checked[check.number], self._last_ended = 1, check.number
            if self._has_changed(look, check.epoch):
                report.changed_epochs.add(check.epoch)
        report.adapter_reads += self._reads
        self._reads.clear()

    def _note_sleep(self, sleep: Callable[..., None], *arguments: object, **named: object) -> None:
        self._is_asleep = True
        sleep(*arguments, **named)

    def _note_waking(self, wake_up: Callable[..., None], tags: list[str] | None = None) -> None:
        wake_up(tags)
        self._is_asleep &= tags is not None and "weights" not in tags

    def _note_replacement(self, original: Callable[[], None]) -> None:
        """Follows every reload and weight transfer, also of weights that a kernel has packed out of sight."""
        self._were_replaced = True
        original()

    def _note_read(self, load: Callable[[LoRARequest], object], adapter: LoRARequest) -> object:
        before, loaded, after = _files(adapter), load(adapter), _files(adapter)
        stood_still = after is not None and (after == before or after.from_hub)
        read: Checkpoint | str | None = None
        if after and stood_still:
            with suppress(OSError):
                read = after.fingerprint() if self._among_hosts else after
        self._reads.append(AdapterRead(adapter.lora_int_id, adapter.lora_path, read))
        return loaded


def _files(adapter: LoRARequest) -> Checkpoint | None:
    # A trainer's subclass brings tensors of its own, whatever its path.
    if type(adapter) is LoRARequest:
        with suppress(OSError, ValueError):
            return Checkpoint.find(adapter.lora_path)
    return None
