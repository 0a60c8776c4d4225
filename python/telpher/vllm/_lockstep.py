"""Keeps the schedulers of one engine in agreement. Under vLLM's external_launcher, each tensor rank has its own.

They stay alike as long as they are given the same. So one decides for all whatever depends on a server, a clock or
chance, and each hears every worker. Only the names of requests differ between them, since vLLM draws those at random.
"""

import time
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch.distributed
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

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


class Schedulers:
    """All have to make the same calls in the same order. With only one, a call costs nothing."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._rank = 0
        self._time = 0.0
        self.gather(None)

    def gather(self, own: T) -> list[T]:
        if self.count == 1:
            return [own]
        self._rank, words = _all_gather((time.monotonic(), own))
        self._time = words[0][0]
        return [word for _, word in words]

    def decide(self, decision: Callable[[], T]) -> T:
        """Only the first scheduler calls the function."""
        first: Any = self.gather(None if self._rank else decision())[0]
        return first  # type: ignore[no-any-return]

    def unanimous(self, own: T) -> T | None:
        return own if all(other == own for other in self.gather(own)) else None

    def now(self) -> float:
        """Among several, it is the first one's time when they last spoke."""
        return time.monotonic() if self.count == 1 else self._time


ALONE = Schedulers(1)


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
