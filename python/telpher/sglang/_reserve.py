"""Keeps GPU memory from SGLang's pools, which take their share of what is free before any linker is made."""

from typing import Any

import torch

from ..connector.reserve import size_reserve
from ..connector.settings import read_settings


def reserve(scheduler: Any, config: dict[str, Any]) -> None:
    """Is for after SGLang has measured the GPU without its weights, so that the pools alone give the memory up."""
    if scheduler.tp_worker.device != "cpu":
        ranks = scheduler.server_args.resolved_dict()["tp_size"]
        size, most = size_reserve(read_settings(config.get("linker_extra_config", {}), ranks))
        scheduler.telpher_reserve = torch.empty(size, dtype=torch.uint8, device=scheduler.tp_worker.device)
        scheduler.telpher_most_ram_bytes = most


def most_ram_bytes(scheduler: Any) -> int:
    """Returns the largest RAM tier that there is room for, or 0 for any."""
    return getattr(scheduler, "telpher_most_ram_bytes", 0)


def release(scheduler: Any) -> None:
    """Is for the moment before the memory is put to use."""
    if vars(scheduler).pop("telpher_reserve", None) is not None:
        torch.cuda.empty_cache()
