from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from . import _abi
from ._enums import Tier
from ._errors import InvalidError, UnavailableError
from ._identities import IdentityStats, list_identities
from ._identity import Identity
from ._library import interruptibly, library, run_task
from ._lifetime import root_closer
from ._namespace import Namespace
from ._stats import Stats, TierStats
from ._steering import Erased, Tally, Task, reader, selection
from ._tenants import Quota, encode_quotas

StrPath = str | os.PathLike[str]


def _optional(name: str, value: StrPath | None) -> bytes:
    """C takes an empty text for none, but here one is mostly a variable that was not set."""
    if value == "":
        raise InvalidError(f"{name} is empty: give a value, or None")
    return _abi.text(name, value or "")


class Cache:
    """An open cache, in this process or in a `telpher serve`. Zero or None is each option's default.

    Peers are a tier of `telpher serve` only.

    A path may begin with ~ or file:///. One that is empty, or has another scheme or an unexpanded variable, is refused.

    Args:
        ram_bytes: the arena, which is the RAM tier: 4 GiB, or a quarter of the memory limit if that is less.
        dirs: the directory behind the arena, or one for each drive. One process at a time can use a directory,
            and one that other users can write to is refused.
        capacity_bytes: the cap on all of dirs together: half of their file systems.
        min_free_bytes: what is kept free on each file system: 1 GiB, or 5% if that is less. Negative keeps none.
        write_bytes_per_day: spares the flash: chunks beyond it stay in RAM only.
        direct_io: bypasses the page cache, where the file system allows it.
        threads: how many reads, and how many writes, each directory runs at once: 16.
        policy: "adaptive" or "lru".
        key_file: has the keys that encrypt the chunks in dirs, shared_dir and s3, one on each line.
        shared_dir: a directory that the caches of several hosts use at once, as on NFS.
        shared_capacity_bytes: its cap for all of them together, which is required with it.
        s3: a bucket behind the other tiers, as s3://bucket/prefix. The usual AWS_* variables say how to reach it.
        quotas: limits for up to 256 tenants, by their tags. Chunks without a tenant count as NO_TENANT's.
        default_quota: the limits of each other tenant.
        ttl: the seconds that a chunk lives after its store. Use does not prolong it.
        server: the socket of a `telpher serve`. The options above are then the server's to set.
        server_may_be_down: opens even while the server cannot be reached, and connects when it can.
        max_server_ram_bytes: a server with a larger RAM tier counts as down. A GPU's page tables take about 2 MiB
            for each GiB of that tier, and a server may be replaced by a larger one at any time.
        compression: False makes this cache's stores keep the plain bytes. Its loads still take either kind.
        timeout: the seconds that a job may go without progress before it fails: 30.
    """

    def __init__(
        self,
        *,
        ram_bytes: int = 0,
        dirs: StrPath | Sequence[StrPath] = (),
        capacity_bytes: int = 0,
        min_free_bytes: int = 0,
        write_bytes_per_day: int = 0,
        direct_io: bool = False,
        threads: int = 0,
        policy: str | None = None,
        key_file: StrPath | None = None,
        shared_dir: StrPath | None = None,
        shared_capacity_bytes: int = 0,
        s3: str | None = None,
        quotas: Mapping[bytes, Quota] | None = None,
        default_quota: Quota | None = None,
        ttl: float | None = None,
        server: StrPath | None = None,
        server_may_be_down: bool = False,
        max_server_ram_bytes: int = 0,
        compression: bool = True,
        timeout: float | None = None,
    ) -> None:
        paths = [_abi.text("a directory", path) for path in ([dirs] if isinstance(dirs, str | os.PathLike) else dirs)]
        limits = encode_quotas(quotas or {}, default_quota)
        options = _abi.Options(
            ram_bytes=ram_bytes,
            dirs=_abi.array(ctypes.c_char_p, paths),
            dir_count=len(paths),
            capacity_bytes=capacity_bytes,
            min_free_bytes=min_free_bytes,
            write_bytes_per_day=write_bytes_per_day,
            direct_io=direct_io,
            threads=threads,
            policy=_abi.text("policy", policy or ""),
            key_file=_optional("key_file", key_file),
            shared_dir=_optional("shared_dir", shared_dir),
            shared_capacity_bytes=shared_capacity_bytes,
            s3_url=_optional("s3", s3),
            quotas=_abi.array(_abi.Quota, limits),
            quota_count=len(limits),
            ttl_ns=_abi.nanoseconds("ttl", ttl or 0),
            server=_optional("server", server),
            server_may_be_down=server_may_be_down,
            max_server_ram_bytes=max_server_ram_bytes,
            no_compression=not compression,
            timeout_ns=_abi.nanoseconds("timeout", timeout or 0),
        )
        lib = library()

        def open_cache() -> None:
            self._handle = lib.create(lib.open, options)
            self._closer = root_closer(self, self._handle)

        interruptibly(open_cache)

    def namespace(self, identity: Identity) -> Namespace:
        """Returns the namespace of an identity. It refuses one whose chunks are larger than a tier."""
        return Namespace(self, self._handle, identity)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the stores submitted so far are in their files.

        It raises if a chunk stored since the last flush could not be written: a full disk is reported here.
        """
        run_task(library().flush, self._handle, timeout, "the flush is not done")

    def stats(self) -> Stats:
        """Returns the cache's figures, or raises UnavailableError while the server is down."""
        lib, raw = library(), _abi.Stats()
        lib.check(lib.get_stats(self._handle, ctypes.byref(raw)))
        return Stats(*_figures(Stats, raw))

    def tier_stats(self, tier: Tier) -> TierStats:
        """Is stats for Tier.PEER, Tier.SHARED or Tier.S3."""
        lib, raw = library(), _abi.TierStats()
        lib.check(lib.get_tier_stats(self._handle, _abi.integer("tier", tier, ctypes.c_int32), ctypes.byref(raw)))
        return TierStats(*_figures(TierStats, raw))

    def identities(self) -> list[IdentityStats]:
        """Lists those that have chunks on this host or are open, or raises UnavailableError while the server is down.

        While Stats.dirs_indexing is not 0, the directories have more than it says.
        """
        return list_identities(self._handle)

    def status(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns what `telpher status --json` prints, or raises UnavailableError while the server is down."""
        return Task(self, dict[str, Any], library().describe, self._handle).wait(timeout)

    def forget(
        self,
        *,
        tenant: bytes | None = None,
        model: str | None = None,
        identities: Sequence[str] = (),
        all: bool = False,
        expired: bool = False,
        this_host: bool = False,
        check: bool = True,
        timeout: float | None = None,
    ) -> Erased:
        """Erases chunks from RAM, the directories, the shared directory, the bucket and the peers.

        Stores that were submitted before it returns come to nothing. Afterwards none of them hits, even after a crash.

        Args:
            tenant: only this one's. NO_TENANT names the chunks without any.
            model: only those of the identities with this label or model, and of `identities`, which are digests.
            all: has to be set to forget everything.
            expired: removes only what has expired, from the shared directory and the bucket.
            this_host: leaves other hosts' RAM and directories out.
            check: raises UnavailableError if a place could not be reached. Without it, the report lists those.
        """
        flags = bool(all) * _abi.FORGET_ALL | bool(expired) * _abi.FORGET_EXPIRED
        flags |= bool(this_host) * _abi.FORGET_THIS_HOST
        task = Task(
            self, reader(Erased), library().forget, self._handle, selection(tenant, model, identities, None), flags
        )
        try:
            return task.wait(timeout)
        except UnavailableError:
            if check or not task._report()["unreached"]:
                raise
            return reader(Erased)(task._report())

    def pin(
        self,
        seconds: float,
        *,
        tenant: bytes | None = None,
        model: str | None = None,
        identities: Sequence[str] = (),
        keys: Sequence[bytes] | None = None,
    ) -> Task[Tally]:
        """Is Namespace.pin for all that this host has now of a tenant, a model, some identities or some keys."""
        chosen, duration = selection(tenant, model, identities, keys), _abi.nanoseconds("seconds", seconds)
        return Task(self, reader(Tally), library().pin, self._handle, chosen, duration)

    def prefetch(
        self,
        *,
        tenant: bytes | None = None,
        model: str | None = None,
        identities: Sequence[str] = (),
        keys: Sequence[bytes] | None = None,
    ) -> Task[Tally]:
        """Starts warming RAM from all tiers, the newest chunks of each first, within the tenants' quotas."""
        return Task(self, reader(Tally), library().prefetch, self._handle, selection(tenant, model, identities, keys))

    def close(self, timeout: float | None = None) -> None:
        """Flushes for `timeout` seconds at most, by default the cache's own, and then cancels what still runs.

        It returns once nothing can touch any worker's tensors, and raises what flush would. Later calls do nothing.
        """
        self._closer.close(_abi.limit("timeout", timeout))

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _figures(of: Any, raw: _abi.Sized) -> list[Any]:
    return [(bool if field.type is bool else int)(getattr(raw, field.name)) for field in dataclasses.fields(of)]
