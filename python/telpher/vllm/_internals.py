"""The only module that uses vLLM's private names, or tells its releases apart.

The names that a subclass inherits from the connector interface, such as _vllm_config, are not counted as private.
"""

import time
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from vllm.config import ModelConfig
from vllm.model_executor.offloader import get_offloader
from vllm.multimodal.hasher import _get_image_id_bytes
from vllm.multimodal.processing.inputs import _MM_HASH_TAG_CONTENT, _MM_HASH_TAG_UUID
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_offload.base import TierFilter
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..connector.hooks import intercept

try:
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import _parse_tier_filter
except ImportError:
    # Its place in 0.35.
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import _parse_tier_filter

# What an untried vLLM has to have, beyond what is imported: all that the connector wraps, sets or takes a default for,
# and what it needs only on a rare path. A method that is listed with parameters must have just those.
RELIED_ON = {
    "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1": [
        "set_xfer_handshake_metadata_pp_aware(metadata)",
        "on_new_request(request)",
    ],
    "vllm.v1.core.sched.scheduler.Scheduler": [
        *("connector", "requests", "running", "kv_holding_waiting", "finished_recving_kv_req_ids", "pause_state"),
        *("deferred_frees", "defer_block_free", "_aborted_kv_loads", "has_unfinished_requests", "get_request_counts"),
        *("waiting", "async_kv_waiting", "make_stats"),
        "update_from_output(scheduler_output, model_runner_output)",
        "reset_prefix_cache(reset_running_requests, reset_connector)",
        "reset_encoder_cache()",
        "set_pause_state(pause_state)",
        "_preempt_request(request, timestamp, drop_stale_output)",
        "_update_from_kv_xfer_finished(kv_connector_output)",
        "_handle_failed_recving(failed_req_ids)",
        "_refresh_queued_workload(request)",
        "_holds_kv_blocks(request)",
    ],
    "vllm.v1.core.sched.output.SchedulerOutput": [
        *("has_sync_kv_loads", "kv_cache_block_copies", "kv_connector_block_state"),
    ],
    "vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator": ["cache_blocks(request, num_computed_tokens)"],
    "vllm.v1.core.kv_cache_manager.KVCacheManager": ["cache_blocks(request, num_computed_tokens)", "free(request)"],
    "vllm.v1.core.block_pool.BlockPool": ["touch(blocks)", "free_blocks"],
    "vllm.v1.request.Request": [
        *("_all_token_ids", "num_computed_tokens", "num_in_flight_tokens", "drop_stale_output", "prefill_stats"),
        *("skip_reading_external_kv", "get_max_cache_hit_length", "resumable", "prompt_is_token_ids"),
        *("cache_salt", "kv_hints", "session_id", "priority"),
    ],
    "vllm.v1.outputs.ModelRunnerOutput": ["num_nans_in_logits", "kv_connector_output"],
    "vllm.v1.outputs.KVConnectorOutput": ["kv_connector_worker_meta", "finished_recving"],
    "vllm.v1.engine.core.EngineCore": ["collective_rpc", "abort_requests(request_ids)", "execute_dummy_batch()"],
    "vllm.v1.engine.core.EngineCoreProc": [
        "run_busy_loop",
        "input_queue",
        "output_queue",
        "_notify_idle_state_callbacks()",
    ],
    "vllm.v1.worker.gpu_worker.Worker": [
        *("execute_model(scheduler_output)", "sleep", "wake_up(tags)", "synchronize_device()"),
    ],
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner": ["on_target_weights_replaced()", "lora_manager"],
    "vllm.lora.worker_manager.WorkerLoRAManager": ["_load_adapter(lora_request)"],
    "vllm.config.ModelConfig": ["_model_info"],
    "vllm.model_executor.offloader.prefetch.PrefetchOffloader": ["module_offloaders"],
    "vllm.model_executor.offloader.prefetch._ModuleOffloader": ["_param_offloaders"],
    "vllm.model_executor.offloader.prefetch._BaseParamOffloader": ["_param", "_cpu_storage"],
    "vllm.model_executor.models.interfaces.SupportsMultiModal": ["_processor_factory"],
    "vllm.multimodal.hasher.MultiModalHasher": ["hash_kwargs"],
    "vllm.multimodal.inputs.MultiModalFeatureSpec": ["skip_mm_cache", "mm_hash"],
    "vllm.multimodal.processing.inputs.ProcessorInputs": ["get_mm_hashes", "mm_uuid_items"],
}

# How a media hash begins.
BY_CONTENT: str = _MM_HASH_TAG_CONTENT
BY_CLIENT: str = _MM_HASH_TAG_UUID

# vLLM sends it through collective_rpc whenever its front end asks whether the engine is ready. It only reads a flag.
READINESS_PROBE = "has_incomplete_weight_update"


def intercept_rest(core: Any, hook: Callable[..., None]) -> None:
    """An engine in its own process makes this call each time before it waits for a request."""
    intercept(core, "_notify_idle_state_callbacks", hook)


def end_load(scheduler: Any, request_id: str) -> None:
    scheduler._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving={request_id}))


def fail_load(scheduler: Any, request_id: str) -> None:
    scheduler._handle_failed_recving({request_id})


def was_aborted_in_a_load(scheduler: Any, request: Request) -> bool:
    return request.request_id in scheduler._aborted_kv_loads


def holds_blocks(scheduler: Any, request: Request) -> bool:
    return bool(scheduler._holds_kv_blocks(request))


def preempt(scheduler: Any, request: Request) -> None:
    """Also drops whatever the steps under way will say of the request."""
    scheduler.running.remove(request)
    scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)


def take_blocks_back(scheduler: Any, request: Request) -> None:
    """Is for a request that is not running."""
    scheduler.kv_cache_manager.free(request)
    request.num_computed_tokens = 0
    scheduler._refresh_queued_workload(request)


def longest_hit(scheduler: Any, request: Request) -> int:
    """From 0.36, batch-invariant Mamba layers need two tokens left, since a single one would run on other kernels."""
    return int(request.get_max_cache_hit_length()) - (getattr(scheduler, "prefill_chunk_alignment", 1) > 1)


def detached_states(step: SchedulerOutput) -> Iterator[tuple[str, int]]:
    """Yields requests, each with a block that it fills in this step. From 0.36, these are in no block table."""
    for states in (getattr(step, "mamba_prefill_checkpoints", None) or {}).values():
        for request_id, (_, block) in states.items():
            yield request_id, block


def token_array(request: Request) -> "array[int]":
    tokens: array[int] = request._all_token_ids
    return tokens


def tier_filter(wanted: object) -> TierFilter:
    return _parse_tier_filter(wanted)


def has_id_in_exif(media: object) -> bool:
    return _get_image_id_bytes(media) is not None


def can_normalize_on_device(model: ModelConfig) -> bool:
    return bool(model._model_info.supports_mm_device_do_normalize)


def processor_makers(model: object) -> list[Any]:
    """Returns the classes or functions that make a model's media processor, if it has one."""
    factories = getattr(model, "_processor_factory", None)
    return [factories.info, factories.processor] if factories else []


def intercept_adapter_reads(lora_manager: object, hook: Callable[..., object]) -> None:
    intercept(lora_manager, "_load_adapter", hook)


def offloaded_parameters() -> list[tuple[Any, Callable[[], Any]]]:
    """Returns each tensor through which vLLM moves weights, with a function that gives the weights themselves."""
    modules = getattr(get_offloader(), "module_offloaders", ())
    offloaders = [offloader for module in modules for offloader in module._param_offloaders.values()]
    return [(offloader._param, partial(getattr, offloader, "_cpu_storage")) for offloader in offloaders]
