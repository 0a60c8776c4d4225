from __future__ import annotations

import ctypes
from dataclasses import dataclass

from . import _abi
from ._enums import EventKind
from ._library import library, slices
from ._lifetime import free, when_dropped

_BATCH = 256


@dataclass(frozen=True, slots=True)
class Event:
    """Reports a change to one group of a chunk."""

    kind: EventKind
    key: bytes
    group: int


class Subscription:
    """Queues the events of a namespace, in order. It never slows the cache down. Namespace.subscribe makes one."""

    def __init__(self, namespace: object, handle: int) -> None:
        self._namespace, self._handle = namespace, handle
        when_dropped(self, free, handle)

    def poll(self) -> list[Event]:
        """Returns the queued events, which may be none. It never waits."""
        events = batch = self._take(None)
        while len(batch) == _BATCH:
            batch = self._take(None)
            events += batch
        return events

    def next(self, timeout: float | None = None) -> list[Event]:
        """Returns the queued events, after waiting for one if there is none. After the timeout, the list is empty."""
        if events := self.poll():
            return events
        for nanoseconds in slices(timeout):
            if events := self._take(nanoseconds):
                return events + self.poll() if len(events) == _BATCH else events
        return []

    def _take(self, wait_ns: int | None) -> list[Event]:
        lib, count, size = library(), ctypes.c_size_t(), _abi.EVENT.size
        buffer = ctypes.create_string_buffer(_BATCH * size)
        ctypes.c_size_t.from_buffer(buffer).value = size
        if wait_ns is None:
            lib.check(lib.events_poll(self._handle, buffer, _BATCH, count))
        else:
            lib.check(lib.events_wait(self._handle, wait_ns, buffer, _BATCH, count))
        raw = _abi.EVENT.iter_unpack(ctypes.string_at(buffer, count.value * size))
        return [Event(EventKind(kind), key, group) for _, key, kind, group in raw]

    def close(self) -> None:
        """Ends the subscription. Later calls do nothing."""
        free(self._handle)

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
