from __future__ import annotations

import ctypes
from collections.abc import Sequence

from . import _abi, _tensors
from ._enums import Miss, Priority, Tier
from ._events import Subscription
from ._identity import Identity, encode
from ._job import TIERS
from ._layout import Layout
from ._library import interruptibly, library
from ._lifetime import free, when_dropped
from ._steering import Tally, Task, prefix, reader
from ._tenants import NO_TENANT
from ._worker import Worker


class Match:
    """The result of a lookup. A chunk is a hit only if every rank has stored it.

    With described groups, it is if the engines of one split have stored all that this host's workers need of it.
    """

    prefix: int
    """The number of leading keys that hit."""
    tiers: list[Tier]
    """The slowest tier that loading each key would use: `prefix` of them, or with `each` one for every key."""

    def __init__(self, raw: _abi.Match, tiers: bytes) -> None:
        self.prefix = raw.prefix
        self.tiers = [TIERS[tier] for tier in tiers]
        self._raw = raw
        if raw.hold:
            when_dropped(self, free, raw.hold)

    @property
    def miss(self) -> Miss:
        """Why the first key that missed did."""
        return Miss(self._raw.miss) if self._raw.miss < len(Miss) else Miss.NEVER_STORED

    def rate(self, tier: Tier) -> float:
        """Returns the bytes a second, over all ranks, at which a tier has lately served loads, or 0 if unknown."""
        return float(getattr(self._raw, f"{Tier(tier).name.lower()}_rate", 0))

    def release(self) -> None:
        """Ends the hold, if there is one. Without this call, it lasts its time."""
        if self._raw.hold:
            library().release(self._raw.hold)  # Its only error is that it has been called before.

    def __enter__(self) -> Match:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Match(prefix={self.prefix})"


class Namespace:
    """The chunks of one Identity. It needs no device and no closing. Cache.namespace makes one."""

    identity: Identity
    digest: str
    """The namespace's name, as `telpher store ls` shows it."""

    def __init__(self, cache: object, cache_handle: int, identity: Identity) -> None:
        lib, handle, digest = library(), ctypes.c_uint64(), ctypes.create_string_buffer(_abi.DIGEST_BYTES)
        lib.check(lib.namespace(cache_handle, encode(identity), handle, digest))
        self.identity, self.digest = identity, digest.value.decode()
        self._cache, self._handle = cache, handle.value
        when_dropped(self, free, self._handle)

    def lookup(
        self,
        keys: Sequence[bytes],
        *,
        each: bool = False,
        groups: Sequence[int] = (),
        hold: float = 0,
        until_loaded: bool = False,
        peek: bool = False,
        local: bool = False,
        tenant: bytes = NO_TENANT,
        priority: Priority = Priority.NONE,
        priority_for: float = 0,
    ) -> Match:
        """Finds the chunks of a request, whose keys are given in order.

        Only lookups count as use for eviction, so look a request's whole prefix up even where the GPU still has it.
        While the server is down or does not answer within a second, every key misses.

        Args:
            each: looks every key up for itself, instead of stopping at the first miss.
            groups: those that a hit must have. The default is all.
            hold: keeps the hits from eviction until Match.release, or for this many seconds: an hour at most.
            until_loaded: ends the hold sooner, chunk by chunk, as another Cache or a peer loads every rank's share.
            peek: does not count as a use of the chunks, as suits a repeated lookup.
            local: looks only in this host's RAM and directories. Otherwise a miss there may wait 500 ms for others.
            tenant: whose chunks to look for, as tenant_of gives it.
            priority: steers the eviction of the hits in RAM. With `peek` and `local`, the lookup is a mere hint.
                LOW leaves first, so leave out keys that others share. HIGH leaves last but for WAITING, and NORMAL
                takes either back. Both yield when nothing else can leave, and beyond half of RAM.
            priority_for: the seconds that HIGH and WAITING last: an hour at most.
        """
        query = _abi.Query(
            keys=_abi.keys(keys),
            key_count=len(keys),
            groups=_abi.integers("a group", groups, ctypes.c_int32),
            group_count=len(groups),
            hold_ns=_abi.nanoseconds("hold", hold),
            until_loaded=until_loaded,
            each=each,
            peek=peek,
            local=local,
        )
        # Each field costs time, and most lookups have none of these.
        if tenant is not NO_TENANT:
            query.tenant = _abi.tenant(tenant)
        if priority:
            query.priority = _abi.integer("priority", priority, ctypes.c_int64)
            query.priority_ns = _abi.nanoseconds("priority_for", priority_for)
        lib, match, tiers = library(), _abi.Match(), ctypes.create_string_buffer(len(keys))
        lib.check(lib.lookup(self._handle, query, match, tiers))
        return Match(match, tiers.raw if each else tiers.raw[: match.prefix])

    def pin(
        self, keys: Sequence[bytes], seconds: float, *, tenant: bytes = NO_TENANT, groups: Sequence[int] = ()
    ) -> Task[Tally]:
        """Starts keeping chunks on this host for a time, or with 0 ends their pins, and returns at once.

        They stay in the directories, where pins outlast a restart, or without any in RAM. A chunk that is not here
        yet is pinned when it arrives. Pins take a quarter of that place at most, and a tenant's half of its quota:
        beyond that the task fails with LimitError, and pins nothing.
        """
        chosen, duration = prefix(keys, tenant, groups, True), _abi.nanoseconds("seconds", seconds)
        return Task(self, reader(Tally), library().pin, self._handle, chosen, duration)

    def prefetch(
        self, keys: Sequence[bytes], *, tenant: bytes = NO_TENANT, groups: Sequence[int] = (), each: bool = False
    ) -> Task[Tally]:
        """Starts bringing a prefix into RAM from any tier, within the tenant's quota, and returns at once."""
        return Task(self, reader(Tally), library().prefetch, self._handle, prefix(keys, tenant, groups, each))

    def attach(
        self, *groups: _tensors.Tensors, rank: int = 0, stage: int = 0, layers: Sequence[Sequence[int]] | None = None
    ) -> Worker:
        """Returns the worker for one rank's tensors, which it uses in place and keeps alive.

        Each argument has the tensors of one of the identity's groups: a list, or a dict whose names
        errors will use. They are PyTorch tensors or NumPy arrays on one device. `tensor[i]` is block i's
        page, which has to be dense; the pages may lie any distance apart. A group that is not this worker's is empty.
        So attach a layer of shape (blocks, ...) as it is, and one of shape (2, blocks, ...) as its two halves.
        Every data type works, and every bit comes back.

        A described group has the tensors of the stage's layers, each as a view of shape
        (blocks, this rank's heads, rows in a block, a row's elements). Only the last dimension has to be dense.

        While a tensor is attached, what would move its bytes raises: a resize_ that needs more room, and
        share_memory_, which multiprocessing calls too. Share it first. Drop a tensor whose resize_ has raised:
        PyTorch has changed its shape by then.

        Args:
            layers: for each group, the layer of each tensor, from 0.
                By default a described group's have their own numbers, and an opaque group's tensor i is layer i.
                So for the halves of two layers, give [[0, 0, 1, 1]].
        """
        layout = Layout(self.identity, groups)
        lib, raw = library(), layout.encode(rank, stage, layers)
        return interruptibly(lambda: Worker(self, lib.create(lib.attach, self._handle, raw), layout))

    def subscribe(self) -> Subscription:
        """Starts queueing the namespace's events, and goes on across restarts of the server."""
        lib = library()
        return Subscription(self, lib.create(lib.subscribe, self._handle))

    def __repr__(self) -> str:
        return f"Namespace({self.identity.label or self.identity.model!r}, {self.digest})"
