from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _abi
from .._errors import InvalidError
from .._library import interruptibly, library
from .._lifetime import Closer
from ._list import List
from ._region import Region
from ._request import Request, flush, message, post
from ._span import Key, Span, Spannable

# A region or a key stands for all of it.
Side = Span | Region | Key | Sequence[Span | Region | Key]


@dataclass(frozen=True, slots=True)
class Route:
    """The way that bytes take between two regions."""

    path: str
    """One of "process", "shm", "cuda-ipc", "ucx" and "tcp"."""
    reason: str
    """Why each better path is not taken, for people to read."""


class Endpoint:
    """Posts requests to one peer. After a lost connection, the next one connects again. Agent.connect makes one."""

    def __init__(self, agent: object, handle: int, regions: Mapping[Key, Region]) -> None:
        self._handle, self._regions = handle, regions
        self._closer = Closer(self, handle, agent)

    def put(
        self,
        local: Side,
        remote: Side,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request[None]:
        """Starts copying local to remote, which have equally many bytes, however they are cut into ranges.

        With one plain or evenly strided span on each side it returns at once, and a refusal is the request's error.
        Other sides first go through prepare, which may wait for the peer.

        Args:
            notify: reaches the peer's Agent.receive once the bytes are visible there.
            timeout: the seconds after which the request fails. The default is the agent's.
            stream: on a GPU, the request follows the work that this torch.cuda.Stream holds now.
                The default is the current one, and False is none.
        """
        return self._post(False, local, remote, notify, timeout, stream)

    def get(
        self,
        local: Side,
        remote: Side,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request[None]:
        """Starts copying remote to local, and is otherwise like put."""
        return self._post(True, local, remote, notify, timeout, stream)

    def _post(
        self, get: bool, local: Side, remote: Side, notify: Any, timeout: float | None, stream: Any
    ) -> Request[None]:
        here, there = _spans("local", local), _spans("remote", remote)
        if len(here) != 1 or len(there) != 1 or here[0]._listed or there[0]._listed:
            # Dropping the list closes it, which leaves the request alone.
            return self.prepare(here, there)._post(get, None, None, notify, timeout, stream)
        region = self._region(here[0])
        if get and not region._writable:
            raise InvalidError(f"a get into {region!r}, which is read-only")
        sides = here[0]._address, there[0]._address, 0, 0, 0, 0
        return post(self._handle, get, sides, region._gpu, notify, timeout, stream, (self, region, there[0]._region))

    def _region(self, span: Span) -> Region:
        if not isinstance(region := span._region or self._regions.get(span._key), Region):
            raise InvalidError(f"the local side has {span._key!r}, which is of none of this agent's regions")
        return region

    def prepare(self, local: Side, remote: Side) -> List:
        """Checks two sides, merges their neighbours and sets their paths up, which may wait for the peer.

        Descriptors are numbered from 0, span after span. The sides may differ in length if they are posted by index.
        """
        here, there = _spans("local", local), _spans("remote", remote)
        lib, regions = library(), list({self._region(span) for span in here})
        needed = self, {span._region for span in there}

        def prepare() -> List:
            handle = lib.create(lib.prepare, self._handle, _pack(here), len(here), _pack(there), len(there))
            return List(handle, regions, needed)

        return interruptibly(prepare)

    def route(self, local: Region | Key, remote: Region | Key) -> Route:
        """Says which path bytes take between two regions, and sets it up as the first request would."""
        lib, keys, found = library(), (_key(local), _key(remote)), _abi.Route()
        interruptibly(lambda: lib.check(lib.get_route(self._handle, *keys, found)))
        return Route(found.path.decode(), found.reason.decode(errors="replace"))

    def fetch_add(self, key: Key, offset: int, delta: int, *, timeout: float | None = None) -> Request[int]:
        """Adds to the unsigned 64-bit word at an offset that is a multiple of 8. It wraps, and delta may be negative.

        If it fails in flight it may have happened, and it never happens twice.
        """
        return self._atomic(library().fetch_add, key, offset, timeout, _word("delta", delta))

    def compare_and_swap(
        self, key: Key, offset: int, expected: int, value: int, *, timeout: float | None = None
    ) -> Request[int]:
        """Sets the word to value if it holds expected, and is otherwise like fetch_add."""
        words = _word("expected", expected), _word("value", value)
        return self._atomic(library().compare_and_swap, key, offset, timeout, *words)

    def _atomic(
        self, start: Callable[..., int], key: Key, offset: int, timeout: float | None, *words: int
    ) -> Request[int]:
        offset = _abi.integer("offset", offset, ctypes.c_int64)
        job = library().create(start, self._handle, _key(key), offset, *words, _abi.limit("timeout", timeout))
        return Request(job, (self, key), has_value=True)

    def notify(self, data: bytes, *, timeout: float | None = None) -> Request[None]:
        """Sends a notification of up to 64 KiB by itself, in no order with other requests."""
        lib, data = library(), message(data)
        return Request(lib.create(lib.notify, self._handle, data, len(data), _abi.limit("timeout", timeout)), self)

    def flush(self) -> Request[None]:
        """Returns a request that ends when all those before it have. It fails if one has since the last flush."""
        return flush(self, self._handle)

    def close(self) -> None:
        """Cancels the endpoint's requests, waits for them to end, and disconnects. Later calls do nothing."""
        self._closer.close()

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidError("an Endpoint cannot be copied, or leave its process: send the peer's address")


def _spans(name: str, side: Any) -> list[Span]:
    if isinstance(side, Span):
        return [side]
    return [_span(name, part) for part in (side if isinstance(side, list | tuple) else [side])]


def _span(name: str, part: Any) -> Span:
    if isinstance(part, Span):
        return part
    if isinstance(part, Spannable):
        return part._span(0, part.size)
    raise InvalidError(f"{name} has a {type(part).__name__}: want a Span, a Region or a Key. Register a tensor first")


def _pack(spans: list[Span]) -> bytes:
    return b"".join(span._packed for span in spans)


def _key(named: Any) -> bytes:
    if not isinstance(key := named.key if isinstance(named, Region) else named, Key):
        raise InvalidError(f"the key is a {type(named).__name__}: want a Key or a Region")
    return key._text


def _word(name: str, value: Any) -> int:
    is_negative = hasattr(value, "__index__") and value < 0
    return _abi.integer(name, value, ctypes.c_int64 if is_negative else ctypes.c_uint64) % 2**64
