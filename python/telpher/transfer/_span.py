from __future__ import annotations

import ctypes
from typing import Any

from .. import _abi
from .._errors import InvalidError
from .._library import library
from ._arrays import int64s


class Spannable:
    """What a Key and a Region have in common. Ranges are checked against the region when they are used."""

    __slots__ = ()

    @property
    def size(self) -> int:
        """The region's length in bytes."""
        raise NotImplementedError

    def _span(self, *geometry: Any) -> Span:
        raise NotImplementedError

    def span(self, offset: int = 0, size: int | None = None, *, count: int = 1, stride: int | None = None) -> Span:
        """Returns `size` bytes from `offset` on, by default all the rest.

        With a count, it is that many such ranges, each `stride` bytes after the last. The default leaves no gaps.
        """
        offset = _amount("offset", offset)
        size = _amount("size", max(0, self.size - offset) if size is None else size)
        if (count := _amount("count", count)) == 1:
            return self._span(offset, size)
        stride = _amount("stride", size if stride is None else stride)
        if stride < max(size, 1):
            raise InvalidError(f"ranges of {size} bytes at a stride of {stride} overlap")
        return self._span(offset, size, stride, count)

    def ranges(self, offsets: Any, sizes: Any) -> Span:
        """Returns one range at each offset. `offsets` is a tensor, an array or a list; `sizes` is too, or an int."""
        starts = int64s("offsets", offsets)
        count = len(starts) // 8
        if not hasattr(sizes, "__len__"):
            return self._span(0, _amount("sizes", sizes), 1, count, starts)
        if len(lengths := int64s("sizes", sizes)) != len(starts):
            raise InvalidError(f"{count} offsets, and {len(lengths) // 8} sizes")
        return self._span(0, 0, 1, count, starts, lengths)


class Key(Spannable):
    """Names a region, for its own agent and for peers. It holds no secret, and is stale once its region is closed.

    It pickles, and `Key(str(key))` is the same one.
    """

    __slots__ = ("_size", "_text")

    def __init__(self, text: str) -> None:
        lib, size, encoded = library(), ctypes.c_int64(), _abi.text("the key", text)
        lib.check(lib.key_bytes(encoded, size))
        self._text, self._size = encoded.decode("utf-8-sig").strip().encode(), size.value

    @classmethod
    def _known(cls, text: bytes, size: int) -> Key:
        """Does not load the library, so a process that only passes keys on may still fork."""
        key = cls.__new__(cls)
        key._text, key._size = text, size
        return key

    @property
    def size(self) -> int:
        return self._size

    def _span(self, *geometry: Any) -> Span:
        return Span(self, None, *geometry)

    def __reduce__(self) -> tuple[Any, ...]:
        return Key._known, (self._text, self._size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text.decode()

    def __repr__(self) -> str:
        return f"Key({str(self)!r})"


class Span:
    """Ranges of one region, in order. Each is one descriptor, and len() counts them.

    The methods of a Key or a Region make one. It pickles, so a target can describe its own tensor to its peers.
    """

    __slots__ = ("_address", "_geometry", "_key", "_listed", "_packed", "_region")

    def __init__(
        self,
        key: Key,
        region: Spannable | None,
        offset: int,
        size: int,
        stride: int = 0,
        count: int = 1,
        indices: bytes | None = None,
        lengths: bytes | None = None,
    ) -> None:
        # The span keeps the Region that made it, if one did, from being dropped.
        self._key, self._region, self._listed = key, region, indices is not None
        # The struct points into the key and the arrays, which the span has to keep.
        self._geometry = (offset, size, stride, count, indices, lengths)
        self._packed = _abi.SPAN.pack(
            _abi.SPAN.size, _abi.address(key._text), offset, size, stride, count, pointer(indices), pointer(lengths)
        )
        self._address = _abi.address(self._packed)

    @property
    def key(self) -> Key:
        return self._key

    def __len__(self) -> int:
        return self._geometry[3]

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self._key, None, *self._geometry)

    def __repr__(self) -> str:
        offset, size, stride, count, _, lengths = self._geometry
        if self._listed:
            return f"<Span of {count} listed ranges{f' of {size} bytes' if lengths is None else ''} in {self._key}>"
        repeated = f", {count} times at a stride of {stride}," if stride else ""
        return f"<Span of {size} bytes at {offset}{repeated} in {self._key}>"


def pointer(data: bytes | None) -> int:
    return 0 if data is None else _abi.address(data)


def _amount(name: str, value: Any) -> int:
    if (number := _abi.integer(name, value, ctypes.c_int64)) < 0:
        raise InvalidError(f"{name} is {number}, which is negative")
    return number
