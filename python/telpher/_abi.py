"""telpher.h in Python. A test holds the two together."""

import ctypes
import operator
import os
import struct
from collections.abc import Iterable
from ctypes import POINTER, c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from ._errors import InvalidError

VERSION = 1
OK, PENDING = 0, 1
KEY_BYTES = 32
DIGEST_BYTES = 33
ADDRESS_BYTES = 512
REGION_KEY_BYTES = 128
NOTIFICATION_BYTES = 65536
ACCESS_LOCAL_ONLY, ACCESS_READ_ONLY, ACCESS_WRITE_ONLY, ACCESS_READ_WRITE = range(4)
MEMORY_BORROWED, MEMORY_ALLOCATED, MEMORY_FILE = range(3)

# Arrays of these are long, and struct packs them several times faster than ctypes.
EVENT = struct.Struct("N32sii")
SPAN = struct.Struct("NPqqqNPP")
POST = struct.Struct("NPPPNPNPNqPq")


class Sized(ctypes.Structure):
    """A struct that sets its own size, and refuses the numbers that ctypes would silently cut."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self))
        for name, kind, *_ in self._fields_:
            if name in fields:
                value = fields[name]
                setattr(self, name, integer(name, value, kind) if kind in (c_int32, c_int64) else value)


class Options(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("ram_bytes", c_int64),
        ("dirs", POINTER(c_char_p)),
        ("dir_count", c_size_t),
        ("capacity_bytes", c_int64),
        ("min_free_bytes", c_int64),
        ("write_bytes_per_day", c_int64),
        ("direct_io", c_int32),
        ("threads", c_int32),
        ("policy", c_char_p),
        ("server", c_char_p),
        ("timeout_ns", c_int64),
        ("server_may_be_down", c_int64),
        ("shared_dir", c_char_p),
        ("shared_capacity_bytes", c_int64),
        ("s3_url", c_char_p),
    )


class Group(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("page_bytes", POINTER(c_int64)),
        ("tensor_count", c_size_t),
        ("chunk_blocks", c_int32),
        ("replicated", c_int32),
    )


class Identity(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("model", c_char_p),
        ("weights", c_char_p),
        ("data_type", c_char_p),
        ("ranks", c_int64),
        ("groups", POINTER(Group)),
        ("group_count", c_size_t),
        ("extra", POINTER(c_char_p)),
        ("extra_count", c_size_t),
    )


class Tensor(Sized):
    _fields_ = (("size", c_size_t), ("address", c_size_t), ("bytes", c_int64), ("stride", c_int64))


class Layout(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("rank", c_int64),
        ("tensors", POINTER(Tensor)),
        ("tensor_count", c_size_t),
    )


class Query(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("keys", c_char_p),
        ("key_count", c_size_t),
        ("groups", POINTER(c_int32)),
        ("group_count", c_size_t),
        ("hold_ns", c_int64),
        ("each", c_int32),
        ("peek", c_int32),
        ("local", c_int64),
    )


class Match(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("prefix", c_size_t),
        ("ram_rate", c_double),
        ("disk_rate", c_double),
        ("hold", c_uint64),
        ("peer_rate", c_double),
        ("shared_rate", c_double),
        ("s3_rate", c_double),
    )


class AgentOptions(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("listen", c_char_p),
        ("advertise", c_char_p),
        ("secret", c_char_p),
        ("timeout_ns", c_int64),
        ("silence_ns", c_int64),
        ("streams", c_int64),
        ("cleartext", c_int32),
        ("ucx", c_int32),
    )


class Memory(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("source", c_int32),
        ("access", c_int32),
        ("device", c_char_p),
        ("address", c_size_t),
        ("bytes", c_int64),
        ("fd", c_int64),
    )


class Region(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("handle", c_uint64),
        ("address", c_size_t),
        ("bytes", c_int64),
        ("key", c_char * REGION_KEY_BYTES),
    )


class Peer(Sized):
    _fields_ = (("size", c_size_t), ("address", c_char_p), ("secret", c_char_p), ("path", c_char_p))


class Route(Sized):
    _fields_ = (("size", c_size_t), ("path", c_char * 16), ("reason", c_char * 1024))


class Notification(Sized):
    _fields_ = (
        ("size", c_size_t),
        ("bytes", c_size_t),
        ("sender", c_char * 256),
        ("data", ctypes.c_uint8 * NOTIFICATION_BYTES),
    )


_HANDLE, _OUT = c_uint64, POINTER(c_uint64)

# These keep the GIL, since getting it back from a busy thread takes far longer than they do.
NEVER_WAIT: dict[str, tuple[Any, ...]] = {
    "namespace": (_HANDLE, POINTER(Identity), _OUT, c_char_p),
    "store": (_HANDLE, c_char_p, _OUT),
    "load": (_HANDLE, c_char_p, _OUT),
    "put": (_HANDLE, c_char_p, _OUT),
    "get": (_HANDLE, c_char_p, _OUT),
    "fetch_add": (_HANDLE, c_char_p, c_int64, c_uint64, c_int64, _OUT),
    "compare_and_swap": (_HANDLE, c_char_p, c_int64, c_uint64, c_uint64, c_int64, _OUT),
    "notify": (_HANDLE, c_char_p, c_size_t, c_int64, _OUT),
    "notification_poll": (_HANDLE, POINTER(Notification)),
    "key_bytes": (c_char_p, POINTER(c_int64)),
    "flush": (_HANDLE, _OUT),
    "ready": (_HANDLE, _OUT),
    "close": (_HANDLE, c_int64, _OUT),
    "job_poll": (_HANDLE,),
    "job_cancel": (_HANDLE,),
    "job_results": (_HANDLE, c_void_p, c_void_p, c_size_t),
    "job_chunk": (_HANDLE, c_size_t),
    "job_value": (_HANDLE, POINTER(c_uint64)),
    "events_poll": (_HANDLE, c_void_p, c_size_t, POINTER(c_size_t)),
    "free": (_HANDLE,),
}

MAY_WAIT: dict[str, tuple[Any, ...]] = {
    "open": (POINTER(Options), _OUT),
    "attach": (_HANDLE, POINTER(Layout), _OUT),
    "lookup": (_HANDLE, POINTER(Query), POINTER(Match), c_void_p),
    "release": (_HANDLE,),
    "get_stats": (_HANDLE, c_void_p),
    "get_tier_stats": (_HANDLE, c_int32, c_void_p),
    "subscribe": (_HANDLE, _OUT),
    "agent": (POINTER(AgentOptions), _OUT, c_char_p),
    "register": (_HANDLE, POINTER(Memory), POINTER(Region)),
    "connect": (_HANDLE, POINTER(Peer), _OUT),
    "get_route": (_HANDLE, c_char_p, c_char_p, POINTER(Route)),
    "prepare": (_HANDLE, c_char_p, c_size_t, c_char_p, c_size_t, _OUT),
    "notification_wait": (_HANDLE, c_int64, POINTER(Notification)),
    "job_wait": (_HANDLE, c_int64),
    "events_wait": (_HANDLE, c_int64, c_void_p, c_size_t, POINTER(c_size_t)),
}


def integer(name: str, value: Any, kind: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidError(f"{name} is {value!r}: want an integer") from None
    if kind(number).value != number:
        raise InvalidError(f"{name} is {number}, which is out of range")
    return number


def integers(name: str, values: Iterable[Any], kind: Any) -> Any:
    return array(kind, [integer(name, value, kind) for value in values])


def array(kind: Any, items: list[Any]) -> Any:
    return (kind * len(items))(*items)


def text(name: str, value: object) -> bytes:
    """Encodes a string or a path. C would end it at a NUL, and take two different ones for the same."""
    if not isinstance(value, str | os.PathLike):
        # Bytes may be an address, with its secret.
        shown = f"a {type(value).__name__}" if isinstance(value, bytes | bytearray) else repr(value)
        raise InvalidError(f"{name} is {shown}: want a string")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise InvalidError(f"{name} has a NUL character: {value!r}")
    return encoded


def nanoseconds(name: str, seconds: float) -> int:
    if not isinstance(seconds, int | float) or not 0 <= seconds <= 1e9:
        raise InvalidError(f"{name} is {seconds!r}: want 0 to 1e9 seconds")
    return round(seconds * 1e9)


def limit(name: str, seconds: float | None) -> int:
    """Returns a time limit in nanoseconds, where zero stands for the default."""
    return 0 if seconds is None else max(1, nanoseconds(name, seconds))


def address(data: bytes) -> int:
    return c_void_p.from_buffer(c_char_p(data)).value or 0


def check_key(name: str, key: object) -> None:
    if not isinstance(key, bytes) or len(key) != KEY_BYTES:
        raise InvalidError(f"{name} is {key!r}: want {KEY_BYTES} bytes")
