import ctypes
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import _abi
from ._errors import InvalidError

NO_KEY = bytes(_abi.KEY_BYTES)
"""The parent of a first chunk. A key is any other 32 bytes, and names a chunk with everything before it."""


def next_key(parent: bytes, content: bytes) -> bytes:
    """Returns the key of the chunk that follows `parent` and has the given content, such as its tokens.

    The content has to include whatever else varies by request, such as an adapter or an image.
    """
    _abi.check_key("parent", parent)
    key = hashlib.sha256(parent)
    try:
        key.update(content)
    except (TypeError, ValueError, BufferError):
        raise InvalidError(f"content is a {type(content).__name__}: want bytes, as struct.pack makes") from None
    return key.digest()


@dataclass(frozen=True)
class Group:
    """A set of tensors that share their block ids, and whose pages are opaque.

    Args:
        page_bytes: the size of one block in each tensor, on one rank: see telpher.page_bytes.
        replicated: every rank has the same bytes, as with latent attention. They are stored once.
    """

    page_bytes: Sequence[int]
    chunk_blocks: int = 16
    replicated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "page_bytes", tuple(self.page_bytes))


@dataclass(frozen=True, kw_only=True)
class DescribedGroup:
    """A Group that is known head by head, so that what an engine of one shape has stored loads into any other.

    The other may differ in its tensor ranks, pipeline stages, hosts, block size and layout.
    `go doc github.com/telpher-io/telpher/kvcache` has the rules.

    Args:
        layers: the model's layer number for each tensor of all stages, ascending. If keys and values lie apart,
            list each layer twice, and attach both halves.
        heads: how many the whole model has in each layer. Latent attention has 1.
        row_bytes: the size of one head's row. A row is normally one token's.
    """

    layers: Sequence[int]
    heads: int
    row_bytes: int
    chunk_rows: int = 256

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Everything that decides a chunk's bytes, apart from its key. Change one field, and every lookup misses.

    Its groups are all of one kind. With described ones, ranks, stages, hosts and host are not digested.

    Args:
        label: what people see, as in `telpher store ls`. It is never digested. The default is the model.
        weights: tells one set of weights from another under the same name: a revision or a checksum.
        data_type: that of the cache's elements. If it names bf16, fp16 or fp8, chunks are compressed without loss.
        ranks: how many workers each keep a share of every chunk. With described groups, the tensor ranks of one stage.
        stages: the first layer number of each pipeline stage, from 0. Like hosts and host, it is for described groups.
        hosts: the host of each worker, stage by stage and then rank by rank. By default all are on host 0.
        host: the one whose workers a lookup answers for.
        extra: whatever else changes the bytes, such as RoPE settings. An opaque page is stored in the order of its
            memory, so two layouts that order pages of one size differently have to differ here.
    """

    model: str
    groups: Sequence[Group | DescribedGroup]
    label: str = ""
    weights: str = ""
    data_type: str = ""
    ranks: int = 1
    stages: Sequence[int] = ()
    hosts: Sequence[int] = ()
    host: int = 0
    extra: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("groups", "stages", "hosts"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "extra", dict(self.extra))


def _encode_group(group: Group | DescribedGroup) -> _abi.Group:
    if isinstance(group, DescribedGroup):
        return _abi.Group(
            layers=_abi.integers("a layer", group.layers, ctypes.c_int32),
            layer_count=len(group.layers),
            heads=group.heads,
            row_bytes=group.row_bytes,
            chunk_rows=group.chunk_rows,
        )
    return _abi.Group(
        page_bytes=_abi.integers("a page's size", group.page_bytes, ctypes.c_int64),
        tensor_count=len(group.page_bytes),
        chunk_blocks=group.chunk_blocks,
        replicated=group.replicated,
    )


def encode(identity: Identity) -> _abi.Identity:
    groups = [_encode_group(group) for group in identity.groups]
    extra = [_abi.text(f"extra[{pair[0]!r}]", part) for pair in identity.extra.items() for part in pair]
    return _abi.Identity(
        model=_abi.text("model", identity.model),
        weights=_abi.text("weights", identity.weights),
        data_type=_abi.text("data_type", identity.data_type),
        label=_abi.text("label", identity.label),
        ranks=identity.ranks,
        stages=_abi.integers("a stage's first layer", identity.stages, ctypes.c_int32),
        stage_count=len(identity.stages),
        hosts=_abi.integers("a host", identity.hosts, ctypes.c_int32),
        host_count=len(identity.hosts),
        host=identity.host,
        groups=_abi.array(_abi.Group, groups),
        group_count=len(groups),
        extra=_abi.array(ctypes.c_char_p, extra),
        extra_count=len(identity.extra),
    )
