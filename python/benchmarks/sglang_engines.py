"""Starts the engines that the SGLang benchmark compares, and asks them."""

import time
import uuid
from pathlib import Path
from typing import Any

import torch
from llama import randomize
from sglang.srt.entrypoints import engine
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.model_loader import loader
from transformers import AutoConfig
from workloads import Reply

from telpher.connector.split import is_described
from telpher.sglang import _identity

_UNSTORED = "unstored-"


def get_ready(scheduler: Scheduler, tokens: int) -> None:
    # SGLang settles for a smaller cache than it was asked for.
    if scheduler.max_total_num_tokens <= tokens - scheduler.page_size:
        raise RuntimeError(f"the device has room for {scheduler.max_total_num_tokens} tokens, and not {tokens}")
    if linker := scheduler.tree_cache.linker:
        link = linker.cache_linker._link
        link.worker.wait_ready()
        form = "by heads" if is_described(link.split.whole) else "whole"
        print(f"Telpher moves pages of {scheduler.page_size} tokens {form}", flush=True)


def evict_and_wipe(scheduler: Scheduler) -> None:
    """A flush would empty HiCache too."""
    cache, pool = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator.get_kvcache()
    cache.evict(EvictParams(num_tokens=cache.evictable_size()))
    if left := cache.evictable_size() + cache.protected_size():
        raise RuntimeError(f"{left} tokens are still in use on the device")
    for pages in (*pool.k_buffer, *pool.v_buffer):
        pages.zero_()
    torch.get_device_module(scheduler.device).synchronize()


def _run_scheduler(*arguments: Any, **options: Any) -> None:
    enqueue = Scheduler._add_request_to_queue

    def enqueue_marked(scheduler: Scheduler, request: Any, *arguments: Any, **options: Any) -> None:
        # Both offloads store only what enters the tree.
        request.skip_radix_cache_insert |= request.rid.startswith(_UNSTORED)
        enqueue(scheduler, request, *arguments, **options)

    Scheduler._add_request_to_queue = enqueue_marked
    Scheduler.get_ready, Scheduler.evict_and_wipe = get_ready, evict_and_wipe
    loader.initialize_dummy_weights = randomize
    # A model from files has its pages moved by heads, if they are large enough, and so must this one.
    _identity.BY_RANK_LOADERS = ()
    run_scheduler_process(*arguments, **options)


class _Extended(engine.Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)


def connector(socket: Path, **settings: object) -> dict[str, Any]:
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            "linker": "TelpherLinker",
            "linker_module_path": "telpher.sglang",
            "linker_extra_config": {"server": str(socket), "weights": "the benchmark's"} | settings,
        },
    }


def counters() -> dict[str, float]:
    """Returns the connector's, of this process's engine."""
    # It must not be imported before SGLang has named its folder.
    from prometheus_client.multiprocess import MultiProcessCollector

    prefix = "sglang:telpher_"
    ours = [metric for metric in MultiProcessCollector(None).collect() if metric.name.startswith(prefix)]
    return {metric.name.removeprefix(prefix): sum(sample.value for sample in metric.samples) for metric in ours}


def token_bytes(model: str) -> int:
    """Of keys and values, with full attention in bfloat16."""
    config = AutoConfig.from_pretrained(model)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * config.num_key_value_heads * head * torch.bfloat16.itemsize


class Engine:
    def __init__(self, model: str, is_random: bool, **arguments: Any) -> None:
        self.llm = _Extended(
            model_path=model,
            load_format="dummy" if is_random else "auto",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            incremental_streaming_output=True,
            enable_metrics=True,
            log_level="warning",
            **arguments,
        )
        try:
            self.llm.collective_rpc("get_ready", tokens=arguments["max_total_tokens"])
        except AssertionError:
            self.llm.shutdown()
            raise

    async def ask(self, prompt: list[int], answer_tokens: int = 1, may_store: bool = True) -> Reply:
        name = ("" if may_store else _UNSTORED) + uuid.uuid4().hex
        params = {"max_new_tokens": answer_tokens, "temperature": 0, "ignore_eos": True}
        request = {"rid": name, "input_ids": prompt, "sampling_params": params}
        times, results = [time.perf_counter()], []
        async for result in await self.llm.async_generate(**request, return_logprob=True, stream=True):
            times.append(time.perf_counter())
            results.append(result["meta_info"])
        if results[-1]["finish_reason"]["type"] != "length":
            raise RuntimeError(f"a request ended with {results[-1]['finish_reason']}")
        logprob, token, _ = results[0]["output_token_logprobs"][0]
        return Reply(times, (token, logprob), results[0]["cached_tokens"])

    async def empty_device(self) -> None:
        self.llm.collective_rpc("evict_and_wipe")
