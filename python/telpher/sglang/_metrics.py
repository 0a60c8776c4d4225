"""The connector's counters, for SGLang's /metrics page."""

from collections.abc import Mapping
from typing import Any

from ..connector.metrics import COUNTERS

_NEVER_COUNTED = ("handovers_", "loads_joining_step")
NAMES = [name for name in COUNTERS if not name.startswith(_NEVER_COUNTED)]


class Counts:
    """The rank that logs SGLang's statistics counts for all."""

    def __init__(self, scheduler: Any) -> None:
        context, self._counters = scheduler.metrics_collector_context, {}
        if context.enable_metrics and context.is_stats_logging_rank:
            # It must not be imported before SGLang has named its folder.
            from prometheus_client import Counter

            labels = context.collector.labels
            for name in NAMES:
                self._counters[name] = Counter(f"sglang:telpher_{name}", COUNTERS[name], list(labels)).labels(**labels)

    def add(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            if amount and self._counters:
                self._counters[name].inc(amount)
