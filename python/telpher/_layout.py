"""Checks one worker's tensors against an identity, and says where they are."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from . import _abi
from ._errors import InvalidError
from ._fixed import fixed
from ._identity import DescribedGroup, Identity
from ._tensors import Strided, Tensors, pages_in, writable


class Layout:
    """One worker's tensors, which it keeps alive."""

    def __init__(self, identity: Identity, groups: Sequence[Tensors]) -> None:
        if len(groups) != len(identity.groups):
            raise InvalidError(f"{len(groups)} lists of tensors, where the identity has {len(identity.groups)} groups")
        self._tensors: list[Strided] = []
        self._encoded: list[_abi.Tensor] = []
        for number, (group, tensors) in enumerate(zip(identity.groups, groups, strict=True)):
            if not isinstance(tensors, Sequence | Mapping):
                raise InvalidError(f"group {number} is a {type(tensors).__name__}: want a list or a dict of tensors")
            if not isinstance(group, DescribedGroup) and len(tensors) not in (0, len(group.page_bytes)):
                raise InvalidError(
                    f"group {number} has {len(tensors)} tensors, and the identity {len(group.page_bytes)}"
                )
            named = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
            for index, (label, given) in enumerate(named):
                name = f"tensor {label!r} of group {number}"
                tensor = self._add(name, given)
                if isinstance(group, DescribedGroup):
                    heads = max(group.heads // max(identity.ranks, 1), 1)
                    self._encoded.append(_encode_rows(name, tensor, heads, group.row_bytes))
                else:
                    self._encoded.append(_encode_pages(name, tensor, group.page_bytes[index]))
        if not self._tensors:
            raise InvalidError("no group has a tensor")
        self._counts = [len(tensors) for tensors in groups]

    @property
    def device(self) -> str:
        return self._tensors[0].device

    def _add(self, name: str, given: Any) -> Strided:
        self._tensors.append(tensor := fixed(writable(name, given)))
        if tensor.device != self.device:
            raise InvalidError(f"{name} is on {tensor.device}, and the first tensor on {self.device}")
        return tensor

    def encode(self, rank: int, stage: int, layers: Sequence[Sequence[int]] | None) -> _abi.Layout:
        return _abi.Layout(
            device=self.device.encode(),
            rank=rank,
            stage=stage,
            tensors=_abi.array(_abi.Tensor, self._encoded),
            tensor_count=len(self._encoded),
            group_tensors=_abi.integers("a group's length", self._counts, ctypes.c_int32),
            layers=None if layers is None else self._encode_layers(layers),
        )

    def _encode_layers(self, layers: Sequence[Sequence[int]]) -> Any:
        try:
            counts = [len(group) for group in layers]
        except TypeError:
            raise InvalidError(f"layers is {layers!r}: want a list of numbers for each group") from None
        if counts != self._counts:
            raise InvalidError(f"layers has lists of {counts} numbers, and the groups have {self._counts} tensors")
        return _abi.integers("a layer", [layer for group in layers for layer in group], ctypes.c_int32)


def _encode_pages(name: str, tensor: Strided, page_bytes: int) -> _abi.Tensor:
    pages = pages_in(name, tensor)
    if pages.page_bytes != page_bytes:
        raise InvalidError(f"{name} has pages of {pages.page_bytes} bytes, and the identity says {page_bytes}")
    return _abi.Tensor(address=pages.address, bytes=(pages.blocks - 1) * pages.stride + page_bytes, stride=pages.stride)


def _encode_rows(name: str, tensor: Strided, heads: int, row_bytes: int) -> _abi.Tensor:
    described = tensor.describe(name)
    if len(tensor.shape) != 4 or 0 in tensor.shape:
        raise InvalidError(f"{described}: want a view of shape (blocks, heads, rows, a row's elements)")
    if (tensor.shape[1], tensor.dense_bytes(3)) != (heads, row_bytes):
        raise InvalidError(
            f"{described}: the identity gives this rank {heads} heads, with dense rows of {row_bytes} bytes"
        )
    # The stride of a dimension of one is whatever its library left there.
    dimensions = list(zip(tensor.shape[:3], tensor.strides[:3], strict=True))
    if any(length > 1 and stride <= 0 for length, stride in dimensions):
        raise InvalidError(f"{described}, so its rows overlap or run backwards")
    size = row_bytes + sum((length - 1) * stride for length, stride in dimensions)
    block, head, row = (stride if length > 1 else size for length, stride in dimensions)
    return _abi.Tensor(
        address=tensor.address, bytes=size, stride=block, block_rows=tensor.shape[2], head_stride=head, row_stride=row
    )
