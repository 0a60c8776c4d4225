"""Names media by their contents. SGLang's own hash may be a client's word, and a scheduler cannot tell."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ._fields import digest

# Far more than SGLang's tree and its cache of embeddings can hold.
_MOST_REMEMBERED = 1 << 18


class Marks(NamedTuple):
    # The first and the last token of each run that an item fills, in order, with the item's digest.
    runs: tuple[tuple[int, int, bytes], ...] = ()
    # No token from this one on is cached.
    doubtful_from: float = math.inf


class Media:
    """SGLang reuses KV and embeddings by an item's hash, so that must only ever have stood for one thing."""

    def __init__(self) -> None:
        self._contents: OrderedDict[object, bytes | None] = OrderedDict()

    def marks(self, request: Any) -> Marks:
        runs, doubtful_from = [], math.inf
        for item in request.multimodal_inputs.mm_items:
            if (content := self._content(item)) and item.offsets:
                runs += [(first, last, content) for first, last in item.offsets]
            else:
                doubtful_from = min(doubtful_from, min((first for first, _ in item.offsets or ()), default=0))
        return Marks(tuple(sorted(runs)), doubtful_from)

    def _content(self, item: Any) -> bytes | None:
        content = _digest(item)
        if self._contents.setdefault(item.hash, content) != content:
            content = self._contents[item.hash] = None
        self._contents.move_to_end(item.hash)
        if len(self._contents) > _MOST_REMEMBERED:
            self._contents.popitem(last=False)
        return content


def _digest(item: Any) -> bytes | None:
    """Returns None if the contents are out of reach, as in another process's GPU memory."""
    if item.feature is None and item.precomputed_embeddings is None:
        return None
    contents = hashlib.sha256()
    try:
        _feed(contents, [item.modality, item.format, item.feature, item.precomputed_embeddings])
        _feed(contents, item.model_specific_data)
    except (TypeError, ValueError):
        return None
    return contents.digest()


def _feed(contents: Any, value: object) -> None:
    if isinstance(value, np.ndarray | np.generic):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, torch.Tensor):
        contents.update(repr((value.dtype, tuple(value.shape))).encode())
        contents.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    elif isinstance(value, Mapping | list | tuple):
        contents.update(b"[%d" % len(value))
        for part in sorted(value.items(), key=lambda entry: repr(entry[0])) if isinstance(value, Mapping) else value:
            _feed(contents, part)
    else:
        contents.update(digest(value).encode())
