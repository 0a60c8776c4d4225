"""Telpher keeps an LLM server's KV cache off the GPU, and brings it back fast.

Open a Cache, get the Namespace of an Identity, and attach the engine's paged tensors to get a Worker.
Then, for each request, look its keys up, load the hits and store the rest.
telpher.transfer moves tensors between processes.

Keys are 32 bytes, sizes are in bytes and times in seconds. Everything may be used from several threads.
Submitting and polling keep the GIL, so that a busy thread cannot delay them. Lookups and waits release it.
Later releases may give the dataclasses more fields, so read them by name.

The cache is the Go package's, and `go doc github.com/telpher-io/telpher/kvcache` has its limits.

Lifetimes:
    A dropped job runs on, and keeps its worker and its cache. A dropped worker or cache is closed in the
    background, so call close if you are about to open the same directory again.

    At exit, open caches finish their stores and write their files. os._exit skips that, and multiprocessing ends
    a forked child with it.

Fork:
    The first Cache, Agent or Key(text) loads the library, and the import does not. A child that is forked before
    then works. One that is forked later gets ForkError from every call, and leaves its parent's cache alone: use
    spawn or forkserver. It keeps none of the library's ports, connections or shared memory, except what
    Region.memory or Region.tensor has shown.
"""

from . import transfer
from ._cache import Cache
from ._doctor import Check, doctor
from ._enums import EventKind, Miss, Priority, Tier
from ._errors import (
    CancelledError,
    ClosedError,
    CorruptError,
    DeadlineError,
    DeniedError,
    DroppedError,
    Error,
    ForkError,
    InvalidError,
    LimitError,
    NoPathError,
    NotFoundError,
    StaleError,
    UnavailableError,
    UnreachableError,
)
from ._events import Event, Subscription
from ._identities import IdentityStats
from ._identity import NO_KEY, DescribedGroup, Group, Identity, next_key
from ._job import Job, Result
from ._library import command_path
from ._namespace import Match, Namespace
from ._stats import Stats, TierStats
from ._steering import Erased, Tally, Task
from ._tenants import NO_TENANT, Quota, tenant_of
from ._tensors import page_bytes
from ._worker import Chunk, Worker

__all__ = [
    "NO_KEY",
    "NO_TENANT",
    "Cache",
    "CancelledError",
    "Check",
    "Chunk",
    "ClosedError",
    "CorruptError",
    "DeadlineError",
    "DeniedError",
    "DescribedGroup",
    "DroppedError",
    "Erased",
    "Error",
    "Event",
    "EventKind",
    "ForkError",
    "Group",
    "Identity",
    "IdentityStats",
    "InvalidError",
    "Job",
    "LimitError",
    "Match",
    "Miss",
    "Namespace",
    "NoPathError",
    "NotFoundError",
    "Priority",
    "Quota",
    "Result",
    "StaleError",
    "Stats",
    "Subscription",
    "Tally",
    "Task",
    "Tier",
    "TierStats",
    "UnavailableError",
    "UnreachableError",
    "Worker",
    "command_path",
    "doctor",
    "next_key",
    "page_bytes",
    "tenant_of",
    "transfer",
]
