"""One rank's watch on its weights."""

from typing import Any

import torch

from ..connector.witness import CHANGED, Look, Snapshot, Witness, parameters_of
from ._streams import computing


class Watch:
    """Compares the weights with those that the epoch began with."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._witness: Witness | None = None
        self._snapshot: Snapshot | None = None
        self.begin()

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def begin(self) -> None:
        """Takes the weights as they are, unless it has already."""
        with computing(self._scheduler):
            self._witness = self._witness or Witness(self._weights())

    def end(self) -> None:
        """An update may take hundreds of calls, so the weights are read again only when a request comes."""
        self._witness = self._snapshot = None

    def can_look(self) -> bool:
        return self._witness is not None and "weights" not in self._scheduler.weight_updater.offload_tags

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def look(self, thorough: bool = False) -> Look:
        """Follows every forward pass that has been launched."""
        if self._witness is None or not self.can_look():
            return CHANGED
        with computing(self._scheduler):
            snapshot, self._snapshot = self._snapshot, None
            if snapshot and snapshot.differs_from(self._models()):
                return CHANGED
            return self._witness.look(self._weights(), thorough)

    @torch.inference_mode()  # type: ignore[untyped-decorator, unused-ignore]
    def take_snapshot(self) -> None:
        """The next look compares it."""
        if self.can_look():
            with computing(self._scheduler):
                self._snapshot = Snapshot(self._models())

    def _models(self) -> list[torch.nn.Module]:
        return [self._scheduler.tp_worker.model_runner.model]

    def _weights(self) -> list[torch.Tensor]:
        tensors, plain = parameters_of(self._models()), []
        for tensor in tensors:
            if hasattr(tensor, "__tensor_flatten__"):
                tensors += (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            elif tensor is not None:
                plain.append(tensor)
        return plain
