from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._errors import InvalidError
from .._lifetime import free, when_dropped
from ._arrays import indices
from ._region import Region
from ._request import WHOLE, Request, post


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
        None is all of that side. Indices on the local side's GPU stay there, unless `stream` is given.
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
        if local is None and remote is None:
            return post(self._handle, get, WHOLE, self._gpu, notify, timeout, stream, self._needed)
        # Only a request that follows the current stream is sure to find that stream's indices.
        gpu = self._gpu if stream is None else None
        here, there = indices("local", local, gpu), indices("remote", remote, gpu)
        sides, on_gpu = (0, 0, here.address, here.length, there.address, there.length), (here.on_gpu, there.on_gpu)
        needed = self._needed, [side.owner for side in (here, there) if side.on_gpu]
        return post(self._handle, get, sides, self._gpu, notify, timeout, stream, needed, on_gpu)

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
