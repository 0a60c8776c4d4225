from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from .. import _abi
from .._errors import InvalidError
from .._fixed import fixed
from .._library import interruptibly, library, slices
from .._lifetime import root_closer
from .._tensors import Strided
from ._address import Address
from ._arrays import memory_of
from ._endpoint import Endpoint
from ._region import Region
from ._request import Request, flush
from ._span import Key

Access = Literal["local-only", "read-only", "write-only", "read-write"]

_ACCESS = {
    "local-only": _abi.ACCESS_LOCAL_ONLY,
    "read-only": _abi.ACCESS_READ_ONLY,
    "write-only": _abi.ACCESS_WRITE_ONLY,
    "read-write": _abi.ACCESS_READ_WRITE,
}


@dataclass(frozen=True, slots=True)
class Notification:
    """A message from a peer."""

    sender: str
    """The name that the sending agent gave itself."""
    data: bytes


class Agent:
    """One process's end of transfers. It listens at once, by default on a free port of loopback and under TLS.

    Args:
        name: what peers see on its notifications. The default is random.
        listen: the host and port, such as ":7400" for every interface.
        advertise: the host, or host and port, in its address.
        secret: at least 16 bytes. The address then survives a restart, and connect can compute it.
        cleartext: sends data without TLS to and from peers that choose this too. They still authenticate.
        ucx: loads libucp, or the one that TELPHER_UCX_LIBRARY names, and prefers it to TCP. It trusts the network.
        trust_other_users: lets other users' processes on this host map regions on a GPU, and write-only ones.
            That gives them more than the region.
        streams: how many TCP streams an endpoint spreads its data over: 8, and 24 for a GPU's memory.
        timeout: the seconds after which a call or a request fails, unless it has its own: 30.
        silence: the seconds that a peer may show no sign of life before it counts as lost: 10.
    """

    address: Address

    def __init__(
        self,
        name: str | None = None,
        *,
        listen: str | None = None,
        advertise: str | None = None,
        secret: str | None = None,
        cleartext: bool = False,
        ucx: bool = False,
        trust_other_users: bool = False,
        streams: int = 0,
        timeout: float | None = None,
        silence: float | None = None,
    ) -> None:
        options = _abi.AgentOptions(
            name=_abi.text("name", name or ""),
            listen=_abi.text("listen", listen or ""),
            advertise=_abi.text("advertise", advertise or ""),
            secret=_secret(secret),
            timeout_ns=_abi.limit("timeout", timeout),
            silence_ns=_abi.limit("silence", silence),
            streams=streams,
            cleartext=cleartext,
            ucx=ucx,
            trust_other_users=trust_other_users,
        )
        self._regions: weakref.WeakValueDictionary[Key, Region] = weakref.WeakValueDictionary()
        # Keeps close from unmapping new memory before its region has mapped it again.
        self._allocating = threading.Lock()
        lib = library()

        def start() -> None:
            handle, address = ctypes.c_uint64(), ctypes.create_string_buffer(_abi.ADDRESS_BYTES)
            lib.check(lib.agent(options, handle, address))
            self._handle, self._closer = handle.value, root_closer(self, handle.value)
            self.address = Address(address.value.decode())

        interruptibly(start)

    def register(self, tensor: Any, access: Access = "local-only") -> Region:
        """Registers a dense PyTorch tensor, NumPy array or buffer in place. The region is its bytes, as they lie.

        `access` lets peers read it, write it or both. The agent's own requests need none. On a GPU, this waits for
        the current stream, whose work may still use memory that PyTorch has just handed out again.
        """
        memory, rights = fixed(memory_of("the tensor", tensor)), _access(access)
        if (size := 0 if 0 in memory.shape else memory.dense_bytes(0)) is None:
            advice = "register its base, and use pages or span_of"
            raise InvalidError(f"{memory.describe('the tensor')}, so it is not dense: {advice}")
        if rights & _abi.ACCESS_WRITE_ONLY and not memory.writable:
            raise InvalidError(f"the tensor is read-only, and access is {access!r}")
        if memory.device != "host":
            sys.modules["torch"].cuda.current_stream(memory.device).synchronize()
        wanted = _abi.Memory(access=rights, device=memory.device.encode(), address=memory.address, bytes=size)
        return interruptibly(lambda: self._add(wanted, memory))

    def register_file(self, file: Any, access: Access = "local-only") -> Region:
        """Registers an open file or a file descriptor, at its present length. The caller may close it afterwards."""
        wanted = _abi.Memory(source=_abi.MEMORY_FILE, access=_access(access), fd=_descriptor(file))
        return interruptibly(lambda: self._add(wanted, None))

    def alloc(self, size: int, access: Access = "local-only") -> Region:
        """Allocates zeroed host memory that peers on this host map, instead of using TCP. See Region.memory."""
        wanted = _abi.Memory(source=_abi.MEMORY_ALLOCATED, access=_access(access), device=b"host", bytes=size)

        def allocate() -> Region:
            with self._allocating:
                return self._add(wanted, None)

        return interruptibly(allocate)

    def _add(self, wanted: _abi.Memory, memory: Strided | None) -> Region:
        lib, made = library(), _abi.Region()
        lib.check(lib.register(self._handle, wanted, made))
        region = Region(self, made, memory, allocated=wanted.source == _abi.MEMORY_ALLOCATED)
        self._regions[region.key] = region
        return region

    def connect(self, address: Address | str, *, secret: str | None = None, path: str | None = None) -> Endpoint:
        """Connects to an agent, which may be this one.

        Args:
            address: its Address or that one's text. With `secret`, just its "host:port".
            secret: the one that the peer was started with.
            path: demands "process", "shm", "cuda-ipc", "ucx" or "tcp": data that cannot take it fails with
                NoPathError. By default each pair of regions takes the best that it can.
        """
        if secret is None:
            address = (address if isinstance(address, Address) else Address(address)).reveal()
        elif isinstance(address, Address) or (isinstance(address, str) and "/" in address):
            raise InvalidError("with a secret, give only the host and port, such as 10.0.0.7:7400")
        peer = _abi.Peer(
            address=_abi.text("address", address), secret=_secret(secret), path=_abi.text("path", path or "")
        )
        lib = library()
        return interruptibly(lambda: Endpoint(self, lib.create(lib.connect, self._handle, peer), self._regions))

    def receive(self, timeout: float | None = None) -> Notification | None:
        """Returns the oldest notification, after waiting for one. After the timeout, which may be 0, it is None."""
        lib, raw = library(), _abi.Notification()
        status = lib.notification_poll(self._handle, raw)
        if status == _abi.PENDING:
            for nanoseconds in slices(timeout):
                if (status := lib.notification_wait(self._handle, nanoseconds, raw)) != _abi.PENDING:
                    break
        if lib.check(status) == _abi.PENDING:
            return None
        return Notification(raw.sender.decode(errors="replace"), ctypes.string_at(raw.data, raw.bytes))

    def flush(self) -> Request[None]:
        """Is Endpoint.flush for all the agent's open endpoints."""
        return flush(self, self._handle)

    def close(self, timeout: float | None = None) -> None:
        """Cancels its requests, deregisters its regions as Region.close does, and stops listening."""
        library()  # A forked child must not wait for its parent's lock.
        with self._allocating:
            self._closer.close(_abi.limit("timeout", timeout))

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise InvalidError("an Agent cannot be copied, or leave its process: send its address")

    def __repr__(self) -> str:
        return f"<Agent at {self.address}>"


def _access(access: object) -> int:
    if not isinstance(access, str) or access not in _ACCESS:
        raise InvalidError(f"access is {access!r}: want one of {', '.join(map(repr, _ACCESS))}")
    return _ACCESS[access]


def _descriptor(file: Any) -> int:
    if isinstance(file, int) and not isinstance(file, bool):
        return file
    # A compressed one has a descriptor too, with other bytes than its own.
    if type(file).__module__ not in ("gzip", "bz2", "lzma"):
        with suppress(AttributeError, ValueError):
            descriptor: int = file.fileno()
            file.flush()
            return descriptor
    raise InvalidError(f"the file is a {type(file).__name__}: want an open file or its descriptor")


def _secret(secret: object) -> bytes:
    """Never quotes it. An empty one, as from a variable that is not set, must not pass for none."""
    if secret is not None and (not isinstance(secret, str) or not secret or "\0" in secret):
        raise InvalidError("the secret is empty, is not a string or has a NUL character")
    return _abi.text("the secret", secret or "")
