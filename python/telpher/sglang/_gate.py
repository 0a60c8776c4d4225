"""Makes each layer of a forward pass wait, on its stream, for its share of the step's loads."""

from collections.abc import Collection, Sequence

from .. import Job
from ..connector.log import logger
from ..connector.running import wait_for_layer
from ..connector.witness import Look


class Gate:
    """Is SGLang's layer_done_counter: its pools call wait_until before they hand out a layer's cache.

    A step's loads have ended before the next step is scheduled, so there is never more than one set of them.
    """

    def __init__(self) -> None:
        self.num_layers = 1
        self.trusts_hooks = False
        self._cached: Collection[int] = ()
        self._loads: Sequence[tuple[Job, float]] = ()
        self._unheard: set[int] = set()
        self._look: Look | None = None

    def watch(self, layers: Collection[int], trusts_hooks: bool) -> None:
        self._cached, self.num_layers, self.trusts_hooks = layers, max(layers) + 1, trusts_hooks

    @property
    def consumer_index(self) -> int:
        """A step that is one CUDA graph waits for the last layer at its start, unless this is negative."""
        return 0 if self._loads else -1

    def set_consumer(self, index: int) -> None:
        """Is of no use, since an embedding model's steps leave it out."""

    def open(self, loads: Sequence[tuple[Job, float]], look: Look | None) -> None:
        """Is for before the forward pass, whose stream will follow the current one."""
        self._loads, self._unheard = loads, set(self._cached if loads else ())
        self._look = look
        if not self.trusts_hooks:
            self.wait_until(self.num_layers - 1)

    def wait_until(self, layer: int) -> None:
        if self._loads:
            if self._look:
                # The loads follow the same steps as the check. However long those take, they use up no patience.
                self._look.saw_change()
                self._look = None
            wait_for_layer(self._loads, layer)
            if layer == self.num_layers - 1 and len(self._unheard) == len(self._cached):
                self._unheard.clear()
            self._unheard.discard(layer)

    def close(self) -> bool:
        """Returns False if a layer may have been read without waiting."""
        unheard, self._loads, self._unheard = self._unheard, (), set()
        if unheard:
            logger.warning(
                "Layer %d did not wait for Telpher's load, so the request is recomputed. "
                "From now on a step waits for the whole of a load before it begins",
                min(unheard),
            )
            self.trusts_hooks = False
        return not unheard
