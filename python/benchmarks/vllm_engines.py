"""Starts the engines that the vLLM benchmarks compare, and asks them."""

import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import workloads
from llama import randomize
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.reader import get_metrics_snapshot


class Extension:
    """Methods that vLLM adds to its worker."""

    model_runner: Any
    synchronize_device: Any

    def wait_until_ready(self) -> None:
        for side in getattr(self, "telpher_sides", ()):
            side._worker.wait_ready()

    def wipe(self) -> None:
        for pages in self.model_runner.kv_caches:
            pages.zero_()
        self.synchronize_device()

    def randomize(self) -> None:
        randomize(self.model_runner.model)


def connector(socket: Path, **settings: object) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector="TelpherConnector",
        kv_connector_module_path="telpher.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"server": str(socket), "weights": "the benchmark's"} | settings,
    )


def counters() -> dict[str, float]:
    """Returns the connector's, in this process. vLLM cuts them to whole numbers, so times are left out."""
    prefix = "vllm:telpher_"
    totals: dict[str, float] = {}
    for metric in get_metrics_snapshot():
        if (name := metric.name.removeprefix(prefix)) != metric.name and "seconds" not in name:
            totals[name] = totals.get(name, 0) + metric.value
    return totals


@dataclass(frozen=True)
class Reply(workloads.Reply):
    transfer_params: dict[str, Any] | None


class Engine:
    def __init__(self, model: str, is_random: bool, **arguments: Any) -> None:
        self._is_random = is_random
        defaults = {"load_format": "dummy" if is_random else "auto", "worker_extension_cls": f"{__name__}.Extension"}
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(model=model, dtype="bfloat16", skip_tokenizer_init=True, **defaults | arguments),
            # Only then are the steps and the graphs as large as those of `vllm serve`.
            usage_context=UsageContext.OPENAI_API_SERVER,
        )

    async def get_ready(self) -> None:
        if self._is_random:
            await self.llm.collective_rpc("randomize")
        await self.llm.collective_rpc("wait_until_ready")

    async def ask(
        self,
        prompt: list[int],
        answer_tokens: int = 1,
        may_store: bool = True,
        transfer_params: dict[str, Any] | None = None,
    ) -> Reply:
        params = SamplingParams(max_tokens=answer_tokens, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
        transfer_params = transfer_params if may_store else {"max_offload_tokens": 0}
        params.extra_args = transfer_params and {"kv_transfer_params": transfer_params}
        params.output_kind = RequestOutputKind.DELTA
        times, results = [time.perf_counter()], []
        async for result in self.llm.generate({"prompt_token_ids": prompt}, params, uuid.uuid4().hex):
            times.append(time.perf_counter())
            results.append(result)
        [first] = results[0].outputs
        token = first.token_ids[0]
        first_token = token, first.logprobs[0][token].logprob
        return Reply(times, first_token, results[0].num_cached_tokens, results[-1].kv_transfer_params)

    async def empty_device(self) -> None:
        if not await self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM refused to reset its prefix cache")
        await self.llm.collective_rpc("wipe")
