"""Lists the tensors in which a worker's models keep their weights."""

from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from vllm.model_executor.parameter import SharedWeightParameter

from ..connector.witness import parameters_of
from ._internals import offloaded_parameters


def models_of(worker: Any) -> list[torch.nn.Module]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


class Parameters:
    """Leaves out the tensors through which vLLM itself moves weights while the model stays the same."""

    def __init__(self, worker: Any, balances_experts: bool) -> None:
        self._worker = worker
        self._offloaded = offloaded_parameters()
        moving = [tensor for tensor, _ in self._offloaded]
        if balances_experts:
            layers = [layer for model in models_of(worker) for layer in getattr(model, "expert_weights", ())]
            moving += [weights for layer in layers for weights in layer if isinstance(weights, torch.Tensor)]
        self._moving = {tensor.data_ptr() for tensor in moving}
        self._is_plain: dict[type, bool] = {}

    def now(self) -> list[torch.Tensor]:
        tensors, plain = parameters_of(models_of(self._worker)), []
        for tensor in tensors:
            if self._holds_its_bytes(tensor):
                plain.append(tensor)
            elif isinstance(tensor, SharedWeightParameter):
                tensors += tensor.partitions.values()
            elif tensor is not None:
                tensors += (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        if self._moving:
            plain = [tensor for tensor in plain if tensor.data_ptr() not in self._moving]
        return plain + [weights() for _, weights in self._offloaded]

    def _holds_its_bytes(self, tensor: Any) -> bool:
        if (kind := type(tensor)) not in self._is_plain:
            wraps = isinstance(tensor, SharedWeightParameter) or is_traceable_wrapper_subclass(tensor)
            self._is_plain[kind] = tensor is not None and not wraps
        return self._is_plain[kind]
