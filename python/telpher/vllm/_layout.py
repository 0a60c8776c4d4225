"""Turns vLLM's view of each layer into plain pages of bytes, without copying."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheSpec, group_kernel_blocks
from vllm.v1.kv_cache_layout import KVCacheLayout


class _Span(NamedTuple):
    """A run of bytes that every block has."""

    address: int
    size: int
    stride: int
    view: torch.Tensor
    # The first layer that reads it.
    layer: int


class Pages(NamedTuple):
    """For each group, tensors of shape (blocks, bytes), as few as cover it, and the layer of each."""

    tensors: list[list[torch.Tensor]]
    layers: list[list[int]]


def pages_by_group(
    cache: KVCacheConfig, layout: KVCacheLayout, layers: Mapping[str, torch.Tensor], numbers: Mapping[str, int]
) -> Pages:
    """A layer that has no number is layer 0."""
    blocks = cache.num_blocks
    groups = [_merged(_group_spans(group, blocks, layout, layers, numbers)) for group in cache.kv_cache_groups]
    return Pages(
        [[_as_bytes(span, blocks) for span in spans] for spans in groups],
        [[span.layer for span in spans] for spans in groups],
    )


def _group_spans(
    group: KVCacheGroup,
    blocks: int,
    layout: KVCacheLayout,
    layers: Mapping[str, torch.Tensor],
    numbers: Mapping[str, int],
) -> list[_Span]:
    spans: dict[int, _Span] = {}
    for name, spec in group.kv_cache_specs.items():
        view = layers.get(name)
        if not isinstance(view, torch.Tensor) or view.dim() != 4 or view.shape[0] % blocks:
            found = tuple(view.shape) if isinstance(view, torch.Tensor) else view
            raise ValueError(f"Telpher wants {blocks} blocks in a 4-dimensional tensor for {name}, and found {found}")
        for span in _layer_spans(name, numbers.get(name, 0), spec, view, blocks, layout):
            # A layer that shares another's cache adds nothing.
            spans[span.address] = span._replace(layer=min(span.layer, spans.get(span.address, span).layer))
    return [spans[address] for address in sorted(spans)]


def _layer_spans(
    name: str, layer: int, spec: KVCacheSpec, view: torch.Tensor, blocks: int, layout: KVCacheLayout
) -> Iterator[_Span]:
    if layout.is_block_compact or view.shape[1] == 1:
        # The whole page, with its padding: back ends keep quantisation scales in the page.
        parts, size = [view], spec.page_size_bytes
    else:
        parts, size = list(view.unbind(1)), spec.page_size_bytes // view.shape[1]
    for part in parts:
        paged = group_kernel_blocks(part, blocks)
        stride = paged.stride(0) * paged.element_size()
        last = sum((length - 1) * step for length, step in zip(paged.shape[1:], paged.stride()[1:], strict=True))
        if not (last + 1) * paged.element_size() <= size <= stride:
            raise ValueError(
                f"Telpher cannot find pages of {size} bytes in {name}, "
                f"which has shape {tuple(view.shape)} and strides {view.stride()} in layout {layout.name}"
            )
        yield _Span(paged.data_ptr(), size, stride, paged, layer)


def _merged(spans: list[_Span]) -> list[_Span]:
    """Joins neighbours, so that a block whose layers lie together moves as one piece."""
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        touches = span.address == last.address + last.size and _storage(span) == _storage(last)
        if touches and span.stride == last.stride >= last.size + span.size:
            merged[-1] = last._replace(size=last.size + span.size, layer=min(last.layer, span.layer))
        else:
            merged.append(span)
    return merged


def _storage(span: _Span) -> int:
    return int(span.view.untyped_storage().data_ptr())


def _as_bytes(span: _Span, blocks: int) -> torch.Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=span.view.device).set_(span.view.untyped_storage())
    return whole.as_strided((blocks, span.size), (span.stride, 1), span.address - _storage(span))
