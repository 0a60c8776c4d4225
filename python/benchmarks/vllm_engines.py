"""Starts the engines that the vLLM benchmarks compare, and asks them."""

import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

import telpher

ON_DEVICE = "all on the device"


class Extension:
    """Methods that vLLM adds to its worker."""

    model_runner: Any

    def wipe(self) -> None:
        for pages in self.model_runner.kv_caches:
            pages.zero_()

    def randomize(self) -> None:
        """vLLM's dummy weights are so small that the answer would not depend on the prompt."""
        torch.manual_seed(0)
        for weights in self.model_runner.model.parameters():
            weights.data.normal_(0, 0.02) if weights.dim() > 1 else weights.data.fill_(1)


@contextmanager
def telpher_server(ram_gib: int) -> Iterator[KVTransferConfig]:
    """Yields the configuration of a connector to it."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "telpher.sock")
        command = [telpher.command_path(), "serve", f"--socket={socket}", f"--ram={ram_gib}GiB"]
        with subprocess.Popen(command) as server:
            try:
                yield KVTransferConfig(
                    kv_connector="TelpherConnector",
                    kv_connector_module_path="telpher.vllm",
                    kv_role="kv_both",
                    kv_load_failure_policy="recompute",
                    kv_connector_extra_config={"server": str(socket), "weights": "the benchmark's"},
                )
            finally:
                server.terminate()


def contenders(ours: KVTransferConfig, ram_gib: int, device_gib: float) -> dict[str, dict[str, Any]]:
    """The first has no connector, and room on its device for what the others keep in RAM."""
    offloads: dict[str, dict[str, Any]] = {"Telpher": {"kv_transfer_config": ours}}
    if not current_platform.is_cpu():
        offloads["vLLM's own offload"] = {"kv_offloading_size": ram_gib}
    small = {"kv_cache_memory_bytes": int(device_gib * 2**30)}
    return {ON_DEVICE: {"kv_cache_memory_bytes": ram_gib << 30}} | {name: small | own for name, own in offloads.items()}


@dataclass(frozen=True)
class Reply:
    # When the request was sent, and then when each piece of its answer came.
    times: list[float]
    first_token: tuple[int, float]
    cached_tokens: int

    def seconds_to_first_token(self) -> float:
        return self.times[1] - self.times[0]


class Engine:
    def __init__(self, model: str, is_random: bool, **arguments: Any) -> None:
        self._is_random = is_random
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(
                model=model,
                load_format="dummy" if is_random else "auto",
                dtype="float32" if current_platform.is_cpu() else "bfloat16",
                skip_tokenizer_init=True,
                worker_extension_cls=f"{__name__}.Extension",
                **arguments,
            )
        )

    async def __aenter__(self) -> "Engine":
        if self._is_random:
            await self.llm.collective_rpc("randomize")
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.llm.shutdown()

    async def ask(self, prompt: list[int], answer_tokens: int = 1) -> Reply:
        params = SamplingParams(max_tokens=answer_tokens, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
        params.output_kind = RequestOutputKind.DELTA
        times, results = [time.perf_counter()], []
        async for result in self.llm.generate({"prompt_token_ids": prompt}, params, uuid.uuid4().hex):
            times.append(time.perf_counter())
            results.append(result)
        [first] = results[0].outputs
        token = first.token_ids[0]
        return Reply(times, (token, first.logprobs[0][token].logprob), results[0].num_cached_tokens)

    async def empty_device(self) -> None:
        """Leaves it as if every prompt had been evicted from the device."""
        if not await self.llm.reset_prefix_cache():
            raise SystemExit("vLLM refused to reset its prefix cache")
        await self.llm.collective_rpc("wipe")
