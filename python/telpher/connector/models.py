"""What decides the KV of any engine's model: the Transformers configuration, and the device."""

import platform
from collections.abc import Mapping
from typing import Any

import torch

_WHERE_FROM = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
# Transformers computes these kinds of RoPE from the longest sequence.
_LONG_ROPES = ("'longrope'", "'su'", "'dynamic'")


def without_origin(table: Mapping[Any, Any]) -> dict[Any, Any]:
    kept = {key: value for key, value in table.items() if key not in _WHERE_FROM}
    return {key: without_origin(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def has_long_rope(config: Mapping[Any, Any]) -> bool:
    return any(kind in repr(config) for kind in _LONG_ROPES)


def hardware(device: torch.device) -> str:
    """A back end may order a page's elements to suit the instructions that it finds."""
    if device.type == "cuda":
        return "cuda {}.{}".format(*torch.cuda.get_device_capability(device))
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} amx={torch.cpu._is_amx_tile_supported()}"
