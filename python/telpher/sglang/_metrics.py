"""The connector's counters, for SGLang's /metrics page."""

from collections.abc import Mapping
from typing import Any

from ..connector.metrics import CONNECTED, COUNTERS, MISSED, MISSES
from ..connector.misses import REASONS

_NEVER_COUNTED = ("handovers_", "loads_joining_step")
NAMES = [name for name in COUNTERS if not name.startswith(_NEVER_COUNTED)]


class Counts:
    """The rank that logs SGLang's statistics counts for all, from any thread."""

    def __init__(self, scheduler: Any) -> None:
        context, self._counters = scheduler.metrics_collector_context, {}
        self._connected = None
        if context.enable_metrics and context.is_stats_logging_rank:
            # It must not be imported before SGLang has named its folder.
            from prometheus_client import Counter, Gauge

            labels = context.collector.labels
            for name in NAMES:
                self._counters[name] = Counter(f"sglang:telpher_{name}", COUNTERS[name], list(labels)).labels(**labels)
            misses = Counter(f"sglang:telpher_{MISSES[0]}", MISSES[1], [*labels, "reason"])
            self._counters |= {MISSED + reason: misses.labels(**labels, reason=reason) for reason in REASONS}
            gauge = Gauge(f"sglang:telpher_{CONNECTED[0]}", CONNECTED[1], list(labels), multiprocess_mode="mostrecent")
            self._connected = gauge.labels(**labels)

    def note_connection(self, is_up: bool) -> None:
        if self._connected:
            self._connected.set(is_up)

    def add(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            if amount and self._counters:
                self._counters[name].inc(amount)
