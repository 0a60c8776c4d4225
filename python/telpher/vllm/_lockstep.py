"""Keeps the schedulers of one engine in agreement. Under vLLM's external_launcher, each tensor rank has its own.

Each hears every worker. Only the names of requests differ between them, since vLLM draws those at random.
"""

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch.distributed
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from ..connector.lockstep import Schedulers

T = TypeVar("T")

# What nobody waits for is passed on at least so often.
_MOST_QUIET_STEPS = 256


def schedulers_of(config: VllmConfig) -> int:
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size) if parallel.distributed_executor_backend == "external_launcher" else 1


def _all_gather(own: T) -> tuple[int, list[T]]:
    """Returns this rank, and what each has given."""
    group = get_tp_group()
    everyones: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(everyones, own, group.cpu_group)
    return group.rank_in_group, everyones


def join_schedulers(config: VllmConfig) -> Schedulers:
    return Schedulers(schedulers_of(config), _all_gather)


class _News(NamedTuple):
    """A worker's word after a step, with each request named by its place among the scheduler's."""

    finished: list[int]
    failed: list[int]
    report: Any


class Outputs:
    """Does for each scheduler what vLLM's other executors do for their one: it joins all workers' transfer results."""

    def __init__(self, schedulers: Schedulers, requests: Collection[str]) -> None:
        self._schedulers = schedulers
        self._requests = requests
        self._aggregator = KVOutputAggregator(schedulers.count)
        self._unsent: list[KVConnectorOutput] = []
        self._quiet_steps = 0

    def join(self, output: ModelRunnerOutput, expects_news: bool) -> ModelRunnerOutput:
        """Unless the schedulers expect news, they do not speak, and a worker's word waits."""
        own = output.kv_connector_output or KVConnectorOutput()
        if own.finished_recving or own.kv_connector_worker_meta:
            self._unsent.append(own)
        self._quiet_steps = 0 if expects_news else (self._quiet_steps + 1) % _MOST_QUIET_STEPS
        joined = KVConnectorOutput() if self._quiet_steps else self._exchange()
        # vLLM has one object for all its empty outputs.
        output = copy(output)
        output.kv_connector_output = replace(
            own,
            finished_recving=joined.finished_recving,
            failed_recving=joined.failed_recving,
            kv_connector_worker_meta=joined.kv_connector_worker_meta,
        )
        return output

    def _exchange(self) -> KVConnectorOutput:
        names = list(self._requests)
        own = [
            _News(
                [*map(names.index, word.finished_recving or ())],
                [*map(names.index, word.failed_recving)],
                word.kv_connector_worker_meta,
            )
            for word in self._unsent
        ]
        self._unsent.clear()
        outputs = [_as_output(news, names) for words in self._schedulers.gather(own) for news in words]
        if not outputs:
            return KVConnectorOutput()
        joined = self._aggregator.aggregate(outputs).kv_connector_output
        # vLLM frees aborted requests' blocks in this order, and that of a set would differ between ranks.
        joined.finished_recving = dict.fromkeys(sorted(joined.finished_recving or (), key=names.index)).keys()
        return joined


def _as_output(news: _News, names: list[str]) -> ModelRunnerOutput:
    results = KVConnectorOutput(
        finished_recving={names[place] for place in news.finished},
        failed_recving={names[place] for place in news.failed},
        kv_connector_worker_meta=news.report,
    )
    return ModelRunnerOutput(req_ids=[], kv_connector_output=results)
