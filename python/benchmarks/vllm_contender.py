"""One engine of vllm_ttft.py, in a process of its own, which calls these functions in turn."""

import argparse
import asyncio
from pathlib import Path
from typing import Any

from contest import ON_DEVICE, TELPHER
from llama import FULL, config_of
from vllm.platforms import current_platform
from vllm_engines import Engine, connector, counters
from workloads import Figures, Workloads

_loop = asyncio.new_event_loop()
_workloads: Workloads


def device_gib() -> float | None:
    """Returns None for a CPU."""
    return None if current_platform.is_cpu() else current_platform.get_device_total_memory() / 2**30


def start(options: argparse.Namespace, folder: str, name: str, socket: Path) -> None:
    """Without either offload, the device has room for what the others keep in RAM."""
    global _workloads
    offloads = name != ON_DEVICE
    arguments: dict[str, Any] = {
        "max_model_len": options.tokens * 9 // 8 + 1,
        "enforce_eager": options.eager,
        "kv_cache_memory_bytes": int((options.device_gib if offloads else options.ram_gib) * 2**30),
        # Beside a cache of fixed size, this says only how much has to be free at the start.
        "gpu_memory_utilization": 0.1,
    }
    if name == TELPHER:
        arguments["kv_transfer_config"] = connector(socket, compression=not options.plain)
    elif offloads:
        arguments["kv_offloading_size"] = options.ram_gib
    if not options.model:
        config_of(FULL).save_pretrained(folder)
    _workloads = Workloads(Engine(options.model or folder, not options.model, **arguments), options.tokens, offloads)
    _loop.run_until_complete(_workloads.engine.get_ready())


def run(workload: str, round_number: int) -> Figures:
    return _loop.run_until_complete(getattr(_workloads, workload)(round_number))


def outcome() -> tuple[list[str], dict[str, float]]:
    return _workloads.faults, counters()


def stop() -> None:
    if "_workloads" in globals():
        _workloads.engine.llm.shutdown()
