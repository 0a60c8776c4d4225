import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import _abi
from ._errors import InvalidError

NO_KEY = bytes(_abi.KEY_BYTES)
"""The parent of a first chunk. A key is any other 32 bytes, and names a chunk with everything before it."""


def next_key(parent: bytes, content: bytes) -> bytes:
    """Returns the key of the chunk that follows `parent` and has the given content, such as its tokens."""
    _abi.check_key("parent", parent)
    key = hashlib.sha256(parent)
    try:
        key.update(content)
    except (TypeError, ValueError, BufferError):
        raise InvalidError(f"content is a {type(content).__name__}: want bytes, as struct.pack makes") from None
    return key.digest()


@dataclass(frozen=True)
class Group:
    """A set of tensors that share their block ids."""

    page_bytes: Sequence[int]
    """The size of one block in each tensor, on one rank: see telpher.page_bytes."""
    chunk_blocks: int = 16
    replicated: bool = False
    """Every rank has the same bytes, as with latent attention. They are stored once."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "page_bytes", tuple(self.page_bytes))


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Everything that decides a chunk's bytes, apart from its key. Change one field, and every lookup misses."""

    model: str
    groups: Sequence[Group]
    weights: str = ""
    """Tells one set of weights from another under the same name: a revision or a checksum."""
    data_type: str = ""
    ranks: int = 1
    """How many workers each keep a share of every chunk."""
    extra: Mapping[str, str] = field(default_factory=dict)
    """Whatever else changes the bytes, such as RoPE settings or the order of a page's elements."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        object.__setattr__(self, "extra", dict(self.extra))


def encode(identity: Identity) -> _abi.Identity:
    groups = [
        _abi.Group(
            page_bytes=_abi.integers("a page's size", group.page_bytes, ctypes.c_int64),
            tensor_count=len(group.page_bytes),
            chunk_blocks=group.chunk_blocks,
            replicated=group.replicated,
        )
        for group in identity.groups
    ]
    extra = [_abi.text(f"extra[{pair[0]!r}]", part) for pair in identity.extra.items() for part in pair]
    return _abi.Identity(
        model=_abi.text("model", identity.model),
        weights=_abi.text("weights", identity.weights),
        data_type=_abi.text("data_type", identity.data_type),
        ranks=identity.ranks,
        groups=_abi.array(_abi.Group, groups),
        group_count=len(groups),
        extra=_abi.array(ctypes.c_char_p, extra),
        extra_count=len(identity.extra),
    )
