"""One engine of sglang_ttft.py, in a process of its own, which calls these functions in turn."""

import argparse
import asyncio
import os
from pathlib import Path
from typing import Any

from contest import NO_CACHE, ON_DEVICE, TELPHER
from llama import FULL, config_of
from sglang.srt.platforms import current_platform
from sglang_engines import Engine, connector, counters, token_bytes
from workloads import Figures, Workloads

_loop = asyncio.new_event_loop()
_workloads: Workloads


def device_gib() -> float | None:
    """Returns None for a CPU."""
    return None if current_platform.is_cpu() else current_platform.get_device_total_memory() / 2**30


def start(options: argparse.Namespace, folder: str, name: str, socket: Path) -> None:
    global _workloads
    # With these, SGLang neither probes for its address nor has PyTorch listen on every one.
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}.ranks"
    if not options.model:
        config_of(FULL).save_pretrained(folder)
    model = options.model or folder
    # SGLang wants a few tokens to spare.
    context = options.tokens * 9 // 8 + 16
    room = int((options.ram_gib if name == ON_DEVICE else options.device_gib) * 2**30 / token_bytes(model))
    arguments: dict[str, Any] = {
        "context_length": context,
        "max_total_tokens": min(room, 2 * context) if name == NO_CACHE else room,
        # Beside a cache of fixed size, this says only how much has to stay free. Other engines start meanwhile.
        "mem_fraction_static": 0.98,
        "page_size": options.page_size,
        "disable_cuda_graph": options.eager,
        # No workload has more requests, and graphs take long to capture.
        "cuda_graph_max_bs_decode": 16,
        "disable_radix_cache": name == NO_CACHE,
    }
    if current_platform.is_cpu():
        arguments |= {"device": "cpu", "attention_backend": "torch_native"}
    offloads = name not in (ON_DEVICE, NO_CACHE)
    if name == TELPHER:
        arguments |= connector(socket, compression=not options.plain)
    elif offloads:
        arguments |= {"enable_hierarchical_cache": True, "hicache_ratio": options.ram_gib / options.device_gib}
    engine = Engine(model, not options.model, **arguments)
    _workloads = Workloads(engine, options.tokens, offloads, caches=name != NO_CACHE)


def run(workload: str, round_number: int) -> Figures:
    return _loop.run_until_complete(getattr(_workloads, workload)(round_number))


def outcome() -> tuple[list[str], dict[str, float]]:
    return _workloads.faults, counters()


def stop() -> None:
    if "_workloads" in globals():
        _workloads.engine.llm.shutdown()
