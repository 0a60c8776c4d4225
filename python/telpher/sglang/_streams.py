"""With overlap scheduling, forward passes have a stream of their own, which may be a step behind the scheduler's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def computing(scheduler: Any) -> AbstractContextManager[Any]:
    """Makes the stream of the forward passes the current one."""
    has_own = scheduler.enable_overlap and scheduler.device == "cuda"
    return torch.cuda.stream(scheduler.forward_stream) if has_own else nullcontext()
