"""Telpher keeps an LLM server's KV cache off the GPU, and loads it back at the speed of the bus.

Open a Cache, get the Namespace of an Identity, and attach the engine's paged tensors to get a Worker.
Then, for each request, look its keys up, load the hits and store the rest.
telpher.transfer moves tensors between processes. docs/python.md is the manual.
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
