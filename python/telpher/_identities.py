from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

from . import _abi
from ._library import library


@dataclass(frozen=True)
class IdentityStats:
    """What the cache has of one identity, in this host's RAM and directories, however it is split among workers.

    Its texts are whatever their writer chose, control characters included: log them with repr.
    """

    digest: str
    """Namespace.digest. Without fields, only its first 16 digits are sure to be that."""
    label: str
    """It may be empty without fields."""
    fields: Mapping[str, str]
    """The identity's fields as text, or none if its record is lost or its chunks are from a release that kept none."""
    splits: int
    """The number of ways to split it that the cache knows of."""
    open: bool
    """A Cache that is still open has its namespace."""
    chunks: int
    """A chunk counts once for each of its groups, and for each stage and host that has a share of it here."""
    ram_bytes: int
    disk_bytes: int


def list_identities(cache: int) -> list[IdentityStats]:
    lib, first, count = library(), ctypes.POINTER(_abi.IdentityStats)(), ctypes.c_size_t()
    listing = lib.create(lib.identities, cache, first, count)
    try:
        return [_read(first[i]) for i in range(count.value)]
    finally:
        lib.free(listing)


def _read(raw: _abi.IdentityStats) -> IdentityStats:
    texts = [text.decode() for text in raw.fields[: 2 * raw.field_count]]
    return IdentityStats(
        digest=raw.digest.decode(),
        label=raw.label.decode(),
        fields=dict(zip(texts[::2], texts[1::2], strict=True)),
        splits=raw.splits,
        open=bool(raw.open),
        chunks=raw.chunks,
        ram_bytes=raw.ram_bytes,
        disk_bytes=raw.disk_bytes,
    )
