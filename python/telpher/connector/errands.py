"""Takes hints, pins and prefetches to the server from threads of its own, so that no step waits for one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass

from .. import Chunk, ClosedError, Error, Priority
from .finder import Finder, groups_by_keys
from .geometry import Geometry
from .log import logger, warn_once
from .split import HostView

_MOST_WAITING = 1024
_SLOW_THREADS = 4
# A task that takes longer runs on unwatched.
_WATCH_SECONDS = 10
_CLOSE_SECONDS = 2


@dataclass
class Pin:
    request_id: str
    tenant: bytes
    chunks: list[Chunk]
    seconds: float
    # All its chunks were there, or it has been refused.
    is_settled: bool = False


class _Lane:
    def __init__(self, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, "telpher-errand")
        self.open: set[Future[None]] = set()


class Errands:
    def __init__(self, view: HostView, finder: Finder, geometry: Geometry, count_refusal: Callable[[], None]) -> None:
        """count_refusal is called from any thread."""
        self._view = view
        self._finder = finder
        self._groups = geometry.groups
        self._count_refusal = count_refusal
        # Hints have to keep their order, and so have the tries of a pin. A prefetch may take long.
        self._hints, self._pins, self._prefetches = _Lane(1), _Lane(1), _Lane(_SLOW_THREADS)

    def refuse(self, request_id: str, cause: object) -> None:
        logger.warning("Telpher refuses a hint of request %.80r: %s", request_id, cause)
        self._count_refusal()

    def advise(self, keys: Sequence[bytes], tenant: bytes, priority: Priority, seconds: float = 0) -> None:
        if keys:
            self._run(self._hints, lambda: self._finder.advise(keys, tenant, priority, seconds))

    def pin(self, pin: Pin) -> None:
        self._run(self._pins, lambda: self._pin(pin))

    def prefetch(self, request_id: str, keys: Sequence[bytes], tenant: bytes) -> None:
        if keys:
            self._run(self._prefetches, lambda: self._prefetch(request_id, keys, tenant))

    def _run(self, lane: _Lane, errand: Callable[[], None]) -> None:
        if len(lane.open) >= _MOST_WAITING:
            warn_once("Telpher drops hints while %d wait for its server, and only counts further ones", _MOST_WAITING)
            self._count_refusal()
            return
        lane.open.add(future := lane.threads.submit(errand))
        future.add_done_callback(lane.open.discard)

    def _pin(self, pin: Pin) -> None:
        if pin.is_settled:
            return
        pin.is_settled = True
        try:
            for keys, groups in groups_by_keys(pin.chunks).items():
                if self._view.pin(keys, groups, pin.tenant, pin.seconds).wait(_WATCH_SECONDS).absent:
                    pin.is_settled = False
        except (ClosedError, TimeoutError):
            return
        except Error as error:
            pin.is_settled = True
            self.refuse(pin.request_id, f"its pin has failed: {error}")

    def _prefetch(self, request_id: str, keys: Sequence[bytes], tenant: bytes) -> None:
        try:
            for group, shape in enumerate(self._groups):
                with suppress(TimeoutError):
                    if self._view.prefetch(keys, [group], tenant, each=not shape.is_full).wait(_WATCH_SECONDS).full:
                        return self.refuse(request_id, "its prefetch has stopped at half of RAM or its tenant's quota")
        except ClosedError:
            return None
        except Error as error:
            self.refuse(request_id, f"its prefetch has failed: {error}")

    def wait(self, seconds: float) -> None:
        wait([*self._hints.open.copy(), *self._pins.open.copy(), *self._prefetches.open.copy()], seconds)

    def close(self) -> None:
        self.wait(_CLOSE_SECONDS)
        for lane in self._hints, self._pins, self._prefetches:
            lane.threads.shutdown(wait=False, cancel_futures=True)
