"""vLLM's interface, passed on to the scheduler's half or a worker's."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..connector.geometry import Geometry
from ..connector.hooks import caller_with, required_caller
from ..connector.log import warn_of_reset
from ..connector.server import Place, ensure_server
from ..connector.settings import read_settings
from ..connector.split import Split
from ._engine import Engine
from ._follower import Follower
from ._groups import cache_groups
from ._identity import build_identity, describe_worker
from ._internals import RELIED_ON
from ._layers import Gate, hooked_layers
from ._layout import pages_by_group
from ._lockstep import join_schedulers
from ._media import keep_clients_names_apart
from ._messages import Introduction, Orders, Report
from ._metrics import Counts, PrometheusCounters
from ._migration import OldLoader, released_identity
from ._parameters import models_of
from ._reserve import reserve
from ._rows import rows_by_group
from ._scheduler import SchedulerSide
from ._support import check_agreement, check_company, check_engine, check_failure_policy
from ._versions import check_release
from ._worker import WorkerSide
from ._writers import find_writers


class TelpherConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc, unused-ignore]
    """Keeps vLLM's KV cache in a `telpher serve`. vLLM makes one for its scheduler and one for each worker."""

    # Each half opens the library only once its process has its tensors or its workers, which is after vLLM's forks.
    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        check_release(RELIED_ON)
        super().__init__(vllm_config, role, kv_cache_config)
        ranks = vllm_config.parallel_config.tensor_parallel_size
        self._settings = read_settings(self._kv_transfer_config.kv_connector_extra_config, ranks)
        check_engine(vllm_config, kv_cache_config)
        if role == KVConnectorRole.WORKER:
            check_failure_policy(vllm_config)
        context_ranks = vllm_config.parallel_config.decode_context_parallel_size
        self._geometry = Geometry.of(cache_groups(kv_cache_config, context_ranks), self._settings.chunk_tokens)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """Is the only call that a worker makes to a connector before it measures its free memory."""
        worker = caller_with("model_runner")
        if worker and worker.model_runner and worker.device.type == "cuda":
            ranks = worker.parallel_config.tensor_parallel_size
            reserve(worker, read_settings(kv_transfer_config.kv_connector_extra_config, ranks))
        return KVCacheAccess.IN_PROCESS

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in "_scheduler", "_worker":
            if hasattr(self, half):
                getattr(self, half).close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, cache, settings = self._vllm_config, self._kv_cache_config, self._settings
        worker = required_caller("model_runner", "worker")
        gate = Gate(config, hooked_layers(worker.get_model()), kv_caches)
        pages = pages_by_group(cache, config.cache_config.get_resolved_kv_cache_layout(), kv_caches, gate.numbers)
        models = models_of(worker)
        rows = rows_by_group(cache, self._geometry, kv_caches, find_writers(config, models), gate.numbers)
        self._description = describe_worker(config, cache, settings, self._geometry, kv_caches, pages, rows, models)
        if settings.server is None:
            ensure_server(settings)
        old = OldLoader(released_identity(config, cache, kv_caches, self._description), pages)
        self._worker = WorkerSide(config, settings, self._geometry, pages, rows.pages, old, gate, worker)

    def get_handshake_metadata(self) -> Introduction:
        worker, place, layers = self._worker, Place.here(self._settings), self._worker.count_layers()
        return Introduction(
            self._description, place, worker.name, worker.slot, layers, worker.old.identity, worker.most_ram_bytes
        )

    def unregister_kv_caches(self) -> None:
        self._worker.detach()

    def restore_kv_caches(self) -> None:
        self._worker.attach()

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        """Is the one call that always comes before the forward pass."""
        self._worker.zero(kv_connector_metadata.to_zero)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.begin_step(self._orders(), forward_context)

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.gate.wait_for(layer_name)

    def finish_forward(self) -> None:
        self._worker.end_forward()

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        """All layers are stored together, after the step."""

    def wait_for_save(self) -> None:
        self._worker.end_step(self._orders())

    def _orders(self) -> Orders:
        orders = self._get_connector_metadata()
        assert isinstance(orders, Orders)
        return orders

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.finished_loads(finished_req_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Report | None:
        report = self._worker.report_with_step()
        return None if report.is_empty() else report

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Introduction]) -> None:
        """Takes each worker's word by its stage and rank. vLLM repeats this after every sleep."""
        if hasattr(self, "_scheduler"):
            return
        config, core = self._vllm_config, required_caller("model_executor", "core")
        is_alone = core.scheduler.connector is self
        check_company(config, is_alone)
        schedulers = join_schedulers(config)
        check_agreement(config, self._settings, schedulers)
        words = dict(sorted(word for own in schedulers.gather(metadata) for word in own.items()))
        stages = [[words[key].description for key in keys] for _, keys in groupby(words, itemgetter(0))]
        split = Split.of(build_identity(config, stages), stages, [word.place for word in words.values()])
        engine = Engine(core, words[0, 0].slot, schedulers)
        workers = list(words.values())
        self._scheduler = SchedulerSide(config, self._settings, self._geometry, split, workers, engine, is_alone)
        names = [word.name for word in workers]
        engine.call_workers(WorkerSide.join, names, split, not self._scheduler.asks_for_reports)
        Follower(engine, self._scheduler).start()

    def on_new_request(self, request: Request) -> None:
        self._scheduler.requests.arrive(request)

    def may_load_async(self, request: Request) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer and request.num_tokens > self._geometry.aligned_tokens)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.offer(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.loads_within_step(request)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[CacheHitSource, int]:
        return self._scheduler.hit_sources(request) if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta
        self._scheduler.hear(report if isinstance(report, Report) else Report())

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks()

    def take_events(self) -> Iterable[KVCacheEvent]:
        return self._scheduler.announcer.take() if self._scheduler.announcer else ()

    def reset_cache(self) -> bool:
        self._scheduler.renew_keys()
        warn_of_reset(self._scheduler.namespace.digest)
        return True

    def get_kv_connector_stats(self) -> Counts | None:
        return None if self.role == KVConnectorRole.WORKER else self._scheduler.counts.take()

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        return Counts(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **named: Any) -> PrometheusCounters:
        return PrometheusCounters(*arguments, **named)


keep_clients_names_apart()

# MultiConnector finds its children's statistics by their registered names.
with suppress(ValueError):
    KVConnectorFactory.register_connector("TelpherConnector", __name__, "TelpherConnector")
