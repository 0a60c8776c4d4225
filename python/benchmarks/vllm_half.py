"""One engine of vllm_handover.py, in a process of its own, which calls these functions in turn."""

import argparse
import asyncio
import os
import socket as sockets
from pathlib import Path
from typing import Any

import torch
import vllm_engines
from llama import FULL, QUICK, config_of
from vllm.config import KVTransferConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm_contender import device_gib as device_gib
from vllm_engines import Engine, connector
from workloads import tokens

_loop = asyncio.new_event_loop()
_engine: Engine
_length: int
_prompts: dict[object, list[int]] = {}


@register_model_loader("seeded")
class SeededLoader(DummyModelLoader):  # type: ignore[misc, unused-ignore]
    """Weights that changed after the start would give each engine keys of its own."""

    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        vllm_engines.randomize(model)


class Extension(vllm_engines.Extension):
    """Makes vLLM's worker import this module, and so know the loader."""


def save_model(options: argparse.Namespace, folder: str) -> None:
    config_of(QUICK | {"hidden_size": 1024, "vocab_size": 30000} if options.tiny else FULL).save_pretrained(folder)


def start(options: argparse.Namespace, folder: str, socket: Path | None, prefills: bool) -> None:
    """Without a socket it has NIXL's connector."""
    global _engine, _length
    _length = options.tokens
    _engine = Engine(
        folder,
        is_random=False,
        load_format="seeded",
        worker_extension_cls=f"{__name__}.Extension",
        max_model_len=options.tokens + 256,
        enforce_eager=options.eager,
        kv_cache_memory_bytes=int(options.device_gib * 2**30),
        # Beside a cache of fixed size, this says only how much has to be free at the start.
        gpu_memory_utilization=0.1,
        kv_transfer_config=connector(socket, compression=not options.plain) if socket else _nixl(prefills),
    )
    _loop.run_until_complete(_engine.get_ready())


def _nixl(prefills: bool) -> KVTransferConfig:
    with sockets.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1", VLLM_NIXL_SIDE_CHANNEL_PORT=str(port))
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    return KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_producer" if prefills else "kv_consumer")


def prepare(seeds: list[object]) -> None:
    """Makes the round's prompts, so that neither that nor sending them is timed."""
    _prompts.clear()
    _prompts.update({seed: tokens(_length, "hand-over", seed) for seed in seeds})


def ask(seed: object, params: dict[str, Any]) -> dict[str, Any]:
    """Its times are of a clock that all processes share."""
    reply = _loop.run_until_complete(asyncio.wait_for(_engine.ask(_prompts[seed], transfer_params=params), 120))
    asked, answered, *_ = reply.times
    figures = {"asked": asked, "answered": answered, "cached": reply.cached_tokens}
    return figures | {"token": reply.first_token[0], "params": reply.transfer_params}


def empty_device() -> None:
    _loop.run_until_complete(_engine.empty_device())


def stop() -> None:
    if "_engine" in globals():
        _engine.llm.shutdown()
