"""Derives the keys of a request's chunks. SGLang's page hashes have an adapter's id and no media's contents."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt

from ..connector.keys import Chain, Epochs
from ..connector.lockstep import Schedulers
from ._adapters import Adapters
from ._media import Marks, Media


class KeyChain(Chain):
    def __init__(self, request: Any, root: bytes, tenant: bytes, chunk_tokens: int, marks: Marks) -> None:
        super().__init__(root, tenant, chunk_tokens, lookahead=0)
        # SGLang appends to the second, and replaces the first only to abort the request.
        self._prompt, self._output = request.origin_input_ids, request.output_ids
        self._marks = marks

    def known_tokens(self) -> int:
        return int(min(len(self._prompt) + len(self._output), self._marks.doubtful_from))

    def follows(self, request: Any) -> bool:
        return request.origin_input_ids is self._prompt and request.output_ids is self._output

    def clear_of_media(self, end: int, page: int) -> int:
        """Returns the last page's end, up to that one, which cuts no item. A model may attend both ways within one."""
        for first, last, _ in reversed(self._marks.runs):
            if first < end <= last:
                end = first - first % page
        return end

    def _tokens(self, start: int, end: int) -> npt.NDArray[np.int64]:
        length = len(self._prompt)
        parts = self._prompt[start:end], self._output[max(0, start - length) : max(0, end - length)]
        return np.concatenate([np.array(part, dtype=np.int64) for part in parts])

    def _extras(self, start: int, end: int, next_media: int) -> tuple[bytes, int]:
        return b"".join(content for first, _, content in self._marks.runs if start <= first < end), 0

    def _is_text(self) -> bool:
        return not self._marks.runs


class KeySpace(Epochs):
    def __init__(
        self, chunk_tokens: int, adapters: Adapters, schedulers: Schedulers, tenant: bytes | None = None
    ) -> None:
        super().__init__(schedulers, tenant)
        self.adapters = adapters
        self._chunk_tokens = chunk_tokens
        self._schedulers = schedulers
        self._media = Media()
        self._marks: WeakKeyDictionary[Any, Marks] = WeakKeyDictionary()
        # After new weights, SGLang's cache of embeddings may hold those of earlier ones.
        self.doubts_media = False

    def start(self, request: Any) -> KeyChain | None:
        """Returns None for a request whose KV its keys could not vouch for. It has to see every request."""
        marks = Marks()
        if request.multimodal_inputs is not None:
            if request not in self._marks:
                self._marks[request] = self._schedulers.decide(lambda: self._media.marks(request))
            marks = self._marks[request]
        if self.doubts_media:
            marks = Marks((), min([marks.doubtful_from, *(first for first, _, _ in marks.runs)]))
        root, tenant = self.root(request), self._tenant_of(request.cache_salt)
        return None if root is None else KeyChain(request, root, tenant, self._chunk_tokens, marks)

    def root(self, request: Any) -> bytes | None:
        context = self.adapters.context(request)
        # A session takes tokens back, and the others change the KV of given tokens.
        others = request.session, request.input_embeds, request.positional_embed_overrides, request.token_type_ids
        if context is None or any(other is not None for other in others):
            return None
        return self._root((*context, request.cache_salt))
