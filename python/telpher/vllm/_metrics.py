"""The connector's counters, for vLLM's log and its /metrics page."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ..connector.metrics import COUNTERS


class Counts(KVConnectorStats):  # type: ignore[misc, unused-ignore]
    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            if amount:
                self.data[name] = self.data.get(name, 0) + amount

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: KVConnectorStats) -> "Counts":
        # vLLM shows one dictionary to all its loggers, so it has to stay as it is.
        total = Counts(dict(self.data))
        total.add(**other.data)
        return total

    def reduce(self) -> dict[str, int | float]:
        return {name: round(amount, 3) for name, amount in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class PrometheusCounters(KVConnectorPromMetrics):  # type: ignore[misc, unused-ignore]
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._counters = {}
        for name, meaning in COUNTERS.items():
            counter = self._counter_cls(name=f"vllm:telpher_{name}", documentation=meaning, labelnames=self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)
