from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from . import _abi
from ._enums import Tier
from ._errors import InvalidError
from ._identities import IdentityStats, list_identities
from ._identity import Identity
from ._library import interruptibly, library, run_task
from ._lifetime import root_closer
from ._namespace import Namespace
from ._stats import Stats, TierStats

StrPath = str | os.PathLike[str]


def _optional(name: str, value: StrPath | None) -> bytes:
    """C takes an empty text for none, but here one is mostly a variable that was not set."""
    if value == "":
        raise InvalidError(f"{name} is empty: give a value, or None")
    return _abi.text(name, value or "")


class Cache:
    """An open cache, in this process or in a `telpher serve`. Zero or None is each option's default.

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
        server: the socket of a `telpher serve`. The options above are then the server's to set.
        server_may_be_down: opens even while the server cannot be reached, and connects when it can.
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
        server: StrPath | None = None,
        server_may_be_down: bool = False,
        compression: bool = True,
        timeout: float | None = None,
    ) -> None:
        paths = [_abi.text("a directory", path) for path in ([dirs] if isinstance(dirs, str | os.PathLike) else dirs)]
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
            server=_optional("server", server),
            server_may_be_down=server_may_be_down,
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
