from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from . import _abi
from ._errors import InvalidError

NO_TENANT = bytes(_abi.TENANT_BYTES)


def tenant_of(name_or_salt: str | bytes | None) -> bytes:
    """Returns a tenant's tag. It is a hash, so it does not show that text. None and the empty text give NO_TENANT."""
    if isinstance(name_or_salt, str):
        name_or_salt = name_or_salt.encode(errors="surrogatepass")
    if not isinstance(name_or_salt, bytes | None):
        raise InvalidError(f"a tenant's name is a {type(name_or_salt).__name__}: want a string")
    if not name_or_salt:
        return NO_TENANT
    # Not through the library, so that a process which will fork can call it.
    return hashlib.sha256(b"telpher tenant 1" + name_or_salt).digest()[: _abi.TENANT_BYTES]


@dataclass(frozen=True, slots=True)
class Quota:
    """Limits one tenant on one host. At its quota, a tenant's new chunks replace its own. Zero sets no limit.

    Args:
        ttl: the seconds that its chunks live, in place of the cache's ttl.
        label: stands for the tenant in metrics and in the status: up to 31 letters, digits and _.@-
    """

    ram_bytes: int = 0
    disk_bytes: int = 0
    ttl: float = 0
    label: str = ""


def encode_quotas(named: Mapping[bytes, Quota], default: Quota | None) -> list[_abi.Quota]:
    quotas: list[tuple[bytes | None, Quota]] = [(_abi.tenant(tag), quota) for tag, quota in named.items()]
    if default is not None:
        quotas.append((None, default))
    for _, quota in quotas:
        if not isinstance(quota, Quota):
            raise InvalidError(f"a quota is a {type(quota).__name__}: want a Quota")
    return [
        _abi.Quota(
            tenant=tag,
            ram_bytes=quota.ram_bytes,
            disk_bytes=quota.disk_bytes,
            ttl_ns=_abi.nanoseconds("a quota's ttl", quota.ttl),
            label=_abi.text("a quota's label", quota.label),
        )
        for tag, quota in quotas
    ]
