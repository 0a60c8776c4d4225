"""One rank's watch on its weights."""

from typing import Any

import torch

from ..connector.witness import CHANGED, Look, Witness, parameters_of
from ._streams import computing


class Watch:
    """Compares the weights with those that the epoch began with."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._witness: Witness | None = None
        self.begin()

    def is_asleep(self) -> bool:
        return "weights" in self._scheduler.weight_updater.offload_tags

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def begin(self) -> None:
        """Takes the weights as they are. If they are asleep, whatever wakes counts as changed."""
        with computing(self._scheduler):
            self._witness = None if self.is_asleep() else Witness(self._weights())

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def look(self, thorough: bool = False) -> Look:
        """Follows every forward pass that has been launched."""
        if self._witness is None or self.is_asleep():
            return CHANGED
        with computing(self._scheduler):
            return self._witness.look(self._weights(), thorough)

    def _weights(self) -> list[torch.Tensor]:
        tensors, plain = parameters_of([self._scheduler.tp_worker.model_runner.model]), []
        for tensor in tensors:
            if hasattr(tensor, "__tensor_flatten__"):
                tensors += (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            elif tensor is not None:
                plain.append(tensor)
        return plain
