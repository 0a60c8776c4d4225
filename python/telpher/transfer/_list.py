from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidError
from .._lifetime import free, when_dropped
from ._arrays import int64s
from ._region import Region
from ._request import WHOLE, Request, post
from ._span import pointer


class List:
    """Local and remote descriptors that are checked once, and posted many times. Endpoint.prepare makes one."""

    def __init__(self, handle: int, regions: Sequence[Region], needed: object) -> None:
        self._handle = handle
        self._needed: object = regions, needed
        self._gpu = next((region._gpu for region in regions if region._gpu is not None), None)
        self._read_only = next((repr(region) for region in regions if not region._writable), None)
        when_dropped(self, free, handle)

    def put(
        self,
        local: Any = None,
        remote: Any = None,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request[None]:
        """Copies the local descriptors to the remote ones, and is otherwise like Endpoint.put.

        `local` and `remote` pick descriptors by index, in any order. Each is a tensor, an array or a list.
        None is all of that side. Indices on a GPU are first copied to the host, which waits for the GPU.
        """
        return self._post(False, local, remote, notify, timeout, stream)

    def get(
        self,
        local: Any = None,
        remote: Any = None,
        *,
        notify: bytes | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request[None]:
        """Copies the other way."""
        return self._post(True, local, remote, notify, timeout, stream)

    def _post(
        self, get: bool, local: Any, remote: Any, notify: Any, timeout: float | None, stream: Any
    ) -> Request[None]:
        if get and self._read_only:
            raise InvalidError(f"a get into {self._read_only}, which is read-only")
        sides = WHOLE
        if local is not None or remote is not None:
            here = None if local is None else int64s("local", local)
            there = None if remote is None else int64s("remote", remote)
            sides = 0, 0, pointer(here), len(here or b"") // 8, pointer(there), len(there or b"") // 8
        return post(self._handle, get, sides, self._gpu, notify, timeout, stream, self._needed)

    def close(self) -> None:
        """Releases what the list keeps, on a GPU too. Requests that were posted go on. Later calls do nothing."""
        free(self._handle)
        self._needed = None

    def __enter__(self) -> List:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidError("a List cannot be copied, or leave its process: send its spans")
