"""Sees a worker's caches as rows of heads, without copying, where that is known to be right."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig, KVQuantMode

from ..connector.geometry import Geometry
from ._layout import Pages
from ._writers import Row, Writer


class Shape(NamedTuple):
    """One layer's cache."""

    name: str
    group: int
    # The whole model's, if every number of ranks cuts them alike.
    heads: int | None
    rank_heads: int
    row_bytes: int
    chunk_rows: int
    # What a row is, for people, and whatever else decides its bytes.
    form: str
    content: str
    # Any device and back end with such rows would give them the same bytes, but for rounding.
    is_portable: bool


class Rows(NamedTuple):
    # In the model's order.
    shapes: tuple[Shape, ...]
    # Its tensors have the shape (blocks, heads, rows, a row's elements).
    pages: Pages
    # If the caches cannot be seen so, this says why, and the rest is empty.
    obstacle: str = ""


class _ObstacleError(Exception):
    pass


def rows_by_group(
    cache: KVCacheConfig,
    geometry: Geometry,
    layers: Mapping[str, torch.Tensor],
    writers: Mapping[str, Writer],
    numbers: Mapping[str, int],
) -> Rows:
    """A layer that has no number is layer 0."""
    try:
        return _find_rows(cache, geometry, layers, writers, numbers)
    except _ObstacleError as obstacle:
        return Rows((), Pages([], []), str(obstacle))


def _find_rows(
    cache: KVCacheConfig,
    geometry: Geometry,
    layers: Mapping[str, torch.Tensor],
    writers: Mapping[str, Writer],
    numbers: Mapping[str, int],
) -> Rows:
    groups = {name: number for number, group in enumerate(cache.kv_cache_groups) for name in group.kv_cache_specs}
    if any(shape.is_state for shape in geometry.groups):
        raise _ObstacleError("the model has recurrent states")
    if unknown := groups.keys() - writers.keys():
        raise _ObstacleError(f"{min(unknown)} is none of vLLM's usual attention layers")
    shapes, pages = [], Pages([[] for _ in geometry.groups], [[] for _ in geometry.groups])
    places: dict[tuple[int, int], int] = {}
    for name, writer in writers.items():
        if (group := groups.get(name)) is None:
            continue
        tensors, firsts = pages.tensors[group], pages.layers[group]
        if (place := places.setdefault((group, layers[name].data_ptr()), len(tensors))) < len(tensors):
            # A layer that shares another's cache adds nothing.
            firsts[place] = min(firsts[place], numbers.get(name, 0))
            continue
        spec = cache.kv_cache_groups[group].kv_cache_specs[name]
        if (row := writer.row(spec)) is None:
            raise _ObstacleError(f"it does not know how {writer.backend} fills the pages of {name}")
        view = _as_rows(name, layers[name], cache.num_blocks, row)
        shapes.append(_shape(name, group, geometry.groups[group].kept_blocks, view, spec, writer, row))
        tensors.append(view)
        firsts.append(numbers.get(name, 0))
    return Rows(tuple(shapes), pages)


def _as_rows(name: str, view: torch.Tensor, blocks: int, row: Row) -> torch.Tensor:
    """vLLM's view has the kernel's blocks, of which one of the scheduler's may be several."""
    _, heads, _, elements = view.shape
    split = view.unflatten(0, (blocks, -1)).transpose(1, 2)
    try:
        rows = split.view(blocks, heads, -1, elements * (view.shape[2] if row is Row.BLOCK else 1))
    except RuntimeError:
        rows = None
    if rows is None or rows.stride(3) != 1:
        raise _ObstacleError(f"the rows of {name} are not evenly spaced in a block")
    return rows


def _shape(name: str, group: int, blocks: int, view: torch.Tensor, spec: Any, writer: Writer, row: Row) -> Shape:
    _, rank_heads, block_rows, elements = view.shape
    is_portable = row is not Row.BLOCK and spec.kv_quant_mode == KVQuantMode.NONE and writer.is_stock()
    form = f"{row.value} of {spec.block_size // block_rows} tokens" if row is Row.BLOCK else row.value
    content = (writer.owner, spec.head_size, spec.head_size_v, spec.dtype, spec.kv_quant_mode.name)
    return Shape(
        name=name,
        group=group,
        heads=writer.heads,
        rank_heads=rank_heads,
        row_bytes=elements * view.element_size(),
        chunk_rows=blocks * block_rows,
        form=form if is_portable else f"{form} by {writer.backend}",
        content=repr(content),
        is_portable=is_portable,
    )
