"""The connector's counters, for vLLM's log and its /metrics page."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_COUNTERS = {
    "loads": "Loads that succeeded on every rank.",
    "loads_within_step": "Those of the loads that began and ended within the step that read them.",
    "loads_joining_step": "Those that began earlier, and whose request joined a step before their end was known.",
    "loaded_tokens": "Tokens that those loads covered.",
    "loaded_bytes": "Bytes of KV that those loads delivered, uncompressed.",
    "load_seconds": "Time from scheduling those loads to their end.",
    "failed_loads": "Loads that left tokens to be recomputed.",
    "declined_tokens": "Tokens that were recomputed because their tier was slower than that.",
    "stored_bytes": "Bytes of KV in the stores that succeeded on every rank, uncompressed.",
    "failed_stores": "Stores of which a chunk was dropped.",
    "handovers_sent": "Prefills that were answered with a ticket for a decode engine.",
    "handovers_received": "Loads of all that such a ticket promised.",
    "handovers_lost": "Loads of a ticket's chunks that left tokens to be recomputed.",
    "weight_checks": "Checks that the weights have not changed.",
}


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
        for name, meaning in _COUNTERS.items():
            counter = self._counter_cls(name=f"vllm:telpher_{name}", documentation=meaning, labelnames=self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)
