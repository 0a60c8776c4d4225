from __future__ import annotations

import ctypes
import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from . import _abi
from ._errors import InvalidError
from ._library import library, wait
from ._lifetime import free, when_dropped

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Erased:
    """Reports an erasure."""

    chunks: int
    """A chunk counts once for every host and every shared tier that had it."""
    bytes: int
    ram_chunks: int
    """Those that were in this host's RAM."""
    peers: int
    """How many have carried it out too."""
    format_1_chunks: int
    """Those that remain after an erasure by tenant, since that format names none."""
    unreached: list[str]
    """Describes each place that may still have some."""


@dataclass(frozen=True, slots=True)
class Tally:
    """Counts the chunks of a pin or a prefetch, each once for each of its groups."""

    chunks: int
    bytes: int
    absent: int
    """Those that a pin waits for, or that a prefetch could not get."""
    full: bool
    """A prefetch has stopped at the size of RAM, or at a quota."""


class Task(Generic[T]):
    """A pin or a prefetch under way. Dropped, it runs on. A cache can have 256, counting its erasures."""

    def __init__(self, owner: object, read: Callable[[Any], T], start: Callable[..., int], *arguments: Any) -> None:
        self._owner, self._read = owner, read
        self._handle = library().create(start, *arguments)
        when_dropped(self, free, self._handle)

    def done(self) -> bool:
        """It never waits."""
        return library().job_poll(self._handle) != _abi.PENDING

    def wait(self, timeout: float | None = None) -> T:
        """Returns the report, or raises the task's error. TimeoutError and KeyboardInterrupt leave it running."""
        if library().check(wait(self._handle, timeout)) == _abi.PENDING:
            raise TimeoutError(f"it is still running after {timeout} s")
        return self._read(self._report())

    def _report(self) -> Any:
        lib, text = library(), ctypes.c_char_p()
        lib.check(lib.job_report(self._handle, text))
        return json.loads(text.value or b"")


def reader(kind: type[T]) -> Callable[[Any], T]:
    """A later server may report more."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return lambda report: kind(**{name: report[name] for name in names})


def selection(
    tenant: bytes | None, model: str | None, identities: Sequence[str], keys: Sequence[bytes] | None
) -> _abi.Selection:
    """What is empty by mistake must not stand for everything."""
    if model == "" or (keys is not None and not keys):
        raise InvalidError("model or keys is empty: give a value, or None")
    if isinstance(identities, str):
        raise InvalidError("identities is one digest: want a list of them")
    digests = [_abi.text("an identity", digest) for digest in identities]
    return _abi.Selection(
        tenant=None if tenant is None else _abi.tenant(tenant),
        keys=_abi.keys(keys or ()),
        key_count=len(keys or ()),
        model=_abi.text("model", model or ""),
        identities=_abi.array(ctypes.c_char_p, digests),
        identity_count=len(digests),
    )


def prefix(keys: Sequence[bytes], tenant: bytes, groups: Sequence[int], each: bool) -> _abi.Selection:
    return _abi.Selection(
        tenant=_abi.tenant(tenant),
        keys=_abi.keys(keys),
        key_count=len(keys),
        groups=_abi.integers("a group", groups, ctypes.c_int32),
        group_count=len(groups),
        each=each,
    )
