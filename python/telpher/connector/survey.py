"""Finds out at start-up what this host's cache holds, and says in the log what of that is for this engine."""

import threading
import time
from collections.abc import Callable, Sequence

from .. import Cache, ClosedError, Error, IdentityStats
from .log import logger

_RETRY_SECONDS = 0.5
# The engine's start waits so long for the first try.
_WAIT_SECONDS = 2
_MOST_FIELDS = 8


def survey(cache: Cache, report: Callable[[list[IdentityStats]], None]) -> None:
    """Reports once, and later from another thread if the server is down or has yet to index its directories."""
    tried = threading.Event()

    def run() -> None:
        while True:
            try:
                if not cache.stats().dirs_indexing:
                    return report(cache.identities())
            except ClosedError:
                return None
            except Error:
                pass
            finally:
                tried.set()
            time.sleep(_RETRY_SECONDS)

    threading.Thread(target=run, name="telpher-survey", daemon=True).start()
    tried.wait(_WAIT_SECONDS)


def log_holdings(digest: str, listed: Sequence[IdentityStats]) -> None:
    own = next((entry for entry in listed if entry.digest[:16] == digest[:16]), None)
    logger.info("Telpher's identity for this engine is %s, and this host has %s of it", digest[:16], amount(own))
    if own is None or own.chunks:
        return
    kin = [
        entry
        for entry in listed
        if entry.chunks and entry.fields and (entry.label == own.label or _share(entry, own, "model", "weights"))
    ]
    if near := min(kin, key=lambda entry: len(_differing(entry, own)), default=None):
        names = _differing(near, own)
        shown = [f"{name!r} is {near.fields.get(name)!r} there and {own.fields.get(name)!r} here" for name in names]
        if len(shown) > _MOST_FIELDS:
            shown[_MOST_FIELDS:] = [f"so do {len(shown) - _MOST_FIELDS} more, which `telpher store ls` shows"]
        logger.info(
            "Telpher has %s of %s, for %r, which differs: %s",
            amount(near),
            near.digest[:16],
            near.label,
            "; ".join(shown),
        )


def amount(entry: IdentityStats | None) -> str:
    if entry is None or not entry.chunks:
        return "nothing"
    return f"{entry.chunks} chunks ({entry.ram_bytes / 2**20:.1f} MiB in RAM, {entry.disk_bytes / 2**20:.1f} on disk)"


def _share(one: IdentityStats, other: IdentityStats, *names: str) -> bool:
    return any(one.fields.get(name) == other.fields.get(name) for name in names)


def _differing(one: IdentityStats, other: IdentityStats) -> list[str]:
    return sorted(name for name in {*one.fields, *other.fields} if not _share(one, other, name))
