"""Passes word of a change in the weights between data-parallel engines, whose KV depends on each other's experts."""

import threading
from contextlib import suppress

from vllm.config import VllmConfig
from vllm.distributed import get_dp_group

from ._log import logger
from ._support import shares_experts

_KEY, _WEIGHTS_KEY = "telpher/changes", "telpher/weights"
_PATIENCE_SECONDS = 2


class Neighbours:
    """Counts changes in the store that a worker shares with those of its rank in the other engines."""

    def __init__(self, config: VllmConfig, weights: str) -> None:
        """weights is the identity's. Another host may have other files under the same name."""
        self._config = config
        # vLLM makes a new group, with a new count, when engines come or go.
        self._heard = (id(get_dp_group().cpu_group) if shares_experts(config) else 0, 0)
        self._last_call = threading.Thread()
        if shares_experts(config):
            firsts = get_dp_group().cpu_group.get_group_store().compare_set(_WEIGHTS_KEY, "", weights)
            if firsts != weights.encode():
                logger.warning("Telpher gives the data-parallel engines private keys: their weights may differ")
                self.tell()

    def tell(self) -> None:
        if shares_experts(self._config):
            self._add(1)

    def have_news(self) -> bool:
        """Says whether an engine, which may be this one, has told of a change since the last call, or might have."""
        if not shares_experts(self._config):
            return False
        if self._last_call.is_alive() or (count := self._add(0)) is None:
            logger.warning_once("Telpher cannot ask the other engines about their experts, and takes them as changed")
            return True
        earlier, self._heard = self._heard, count
        return count != earlier

    def _add(self, changes: int) -> tuple[int, int] | None:
        """The store is in another engine's process, and its client would wait for that for many minutes."""
        group, counts = get_dp_group().cpu_group, []

        def add() -> None:
            with suppress(RuntimeError):
                counts.append(group.get_group_store().add(_KEY, changes))

        self._last_call = threading.Thread(target=add, name="telpher-neighbours", daemon=True)
        self._last_call.start()
        self._last_call.join(_PATIENCE_SECONDS)
        return (id(group), counts[0]) if counts else None
