from ._enums import Status


class Error(Exception):
    """The base of Telpher's errors. By itself, a failure of the system or the driver."""


class InvalidError(Error, ValueError):
    """The caller's mistake. No byte has moved."""


class ClosedError(Error):
    """The object, or what it was made from, has been closed."""


class NotFoundError(Error):
    """A chunk to be loaded is not in the cache, or its file has gone."""


class CorruptError(Error):
    """A chunk's file is damaged. The next lookup misses."""


class DroppedError(Error):
    """The cache had no room or no time for a chunk."""


class LimitError(Error):
    """The call is over one of the stated limits."""


class UnavailableError(Error):
    """The server, a directory or the device is down. The cache tries the first two again by itself."""


class CancelledError(Error):
    """The request was cancelled, or the job was before it came to this chunk."""


class DeadlineError(Error):
    """The work ran out of time, and is over. A wait that leaves it running raises TimeoutError."""


class ForkError(Error):
    """Telpher was used in this process's parent before the fork, and cannot work here."""


class StaleError(Error):
    """A key's region is deregistered, or a key or an address is of an agent that is no longer there."""


class DeniedError(Error):
    """A region's access or an agent's secret does not allow the operation."""


class UnreachableError(Error):
    """The peer is dead, silent or cut off. The next request connects again."""


class NoPathError(Error):
    """The path that was demanded cannot be used."""


BY_STATUS: dict[int, type[Error]] = {
    Status.FAILED: Error,
    Status.INVALID: InvalidError,
    Status.CLOSED: ClosedError,
    Status.NOT_FOUND: NotFoundError,
    Status.CORRUPT: CorruptError,
    Status.DROPPED: DroppedError,
    Status.LIMIT: LimitError,
    Status.UNAVAILABLE: UnavailableError,
    Status.CANCELLED: CancelledError,
    Status.DEADLINE: DeadlineError,
    Status.FORKED: ForkError,
    Status.STALE: StaleError,
    Status.DENIED: DeniedError,
    Status.UNREACHABLE: UnreachableError,
    Status.NO_PATH: NoPathError,
}
