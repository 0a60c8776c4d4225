"""The connector's counters, for vLLM's log and its /metrics page."""

from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from ..connector.metrics import CONNECTED, COUNTERS, MISSED, MISSES
from ..connector.misses import REASONS


class Counts(KVConnectorStats):  # type: ignore[misc, unused-ignore]
    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            if name == CONNECTED[0]:
                self.data[name] = amount
            elif amount:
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


class Ledger:
    """Keeps the amounts until vLLM takes them."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._counts = Counts()
        self._news: deque[dict[str, float]] = deque()

    def add(self, **amounts: float) -> None:
        self._counts.add(**amounts)

    def tell(self, **amounts: float) -> None:
        """Is add for other threads, whose news an idle engine would sit on."""
        self._news.append(amounts)
        self._wake()

    def has_news(self) -> bool:
        return bool(self._news)

    def take(self) -> Counts | None:
        while self._news:
            self._counts.add(**self._news.popleft())
        if self._counts.is_empty():
            return None
        counts, self._counts = self._counts, Counts()
        return counts


class PrometheusCounters(KVConnectorPromMetrics):  # type: ignore[misc, unused-ignore]
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        counters = {name: self._make(self._counter_cls, name, meaning) for name, meaning in COUNTERS.items()}
        misses = self._make(self._counter_cls, *MISSES, "reason")
        connected = self._make(self._gauge_cls, *CONNECTED, multiprocess_mode="mostrecent")
        self._updates = {}
        for engine, labels in self.per_engine_labelvalues.items():
            updates = {name: counter.labels(*labels).inc for name, counter in counters.items()}
            updates |= {MISSED + reason: misses.labels(*labels, reason).inc for reason in REASONS}
            self._updates[engine] = updates | {CONNECTED[0]: connected.labels(*labels).set}

    def _make(self, kind: Any, name: str, meaning: str, *labels: str, **options: str) -> Any:
        names = [*self._labelnames, *labels]
        return kind(name=f"vllm:telpher_{name}", documentation=meaning, labelnames=names, **options)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._updates[engine_idx][name](amount)
