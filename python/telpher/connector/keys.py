"""Derives the keys of a request's chunks from its own contents, since an engine's hashes hold less or are random."""

import hashlib
import secrets
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .. import next_key, tenant_of
from .lockstep import Schedulers


class Chain(ABC):
    """One request's keys, which grow with its tokens."""

    def __init__(self, root: bytes, tenant: bytes, chunk_tokens: int, lookahead: int) -> None:
        self.root = root
        self.tenant = tenant
        self.keys: list[bytes] = []
        self._chunk_tokens = chunk_tokens
        # A draft model's KV for one token depends on the tokens after it.
        self._lookahead = lookahead
        self._next_media = 0
        self._short_keys: dict[int, bytes] = {}

    @abstractmethod
    def known_tokens(self) -> int:
        """Returns how many leading tokens can have a key by now."""

    @abstractmethod
    def _tokens(self, start: int, end: int) -> npt.NDArray[np.int64]: ...

    @abstractmethod
    def _extras(self, start: int, end: int, next_media: int) -> tuple[bytes, int]:
        """Returns what else those tokens' KV depends on, and how many media later tokens can pass over."""

    @abstractmethod
    def _is_text(self) -> bool: ...

    def extend(self) -> None:
        size, first = self._chunk_tokens, len(self.keys)
        known = self.known_tokens() // size
        if known <= first:
            return
        tokens = self._tokens(first * size, self.known_tokens() + self._lookahead)
        key = self.keys[-1] if first else self.root
        for chunk in range(first, known):
            start = (chunk - first) * size
            extras, self._next_media = self._extras(chunk * size, (chunk + 1) * size, self._next_media)
            key = next_key(key, tokens[start : start + size + self._lookahead].tobytes() + extras)
            self.keys.append(key)

    def short_keys(self, ends: Sequence[int]) -> list[bytes]:
        """Names the short chunks that end after so many tokens, all within one chunk. The chain has to reach that."""
        if new := [end for end in ends if end not in self._short_keys]:
            start = new[0] - new[0] % self._chunk_tokens
            parent, tokens = self.last_key(start), self._tokens(start, max(new) + self._lookahead).tobytes()
            is_text = self._is_text()
            extras = b""
            for end in new:
                # Those of plain text do not depend on the end.
                extras = extras if extras and is_text else self._extras(start, end, 0)[0]
                # No token is negative, so this is no whole chunk's content.
                content = struct.pack("<q", start - end) + tokens[: 8 * (end - start + self._lookahead)]
                self._short_keys[end] = next_key(parent, content + extras)
        return [self._short_keys[end] for end in ends]

    def last_key(self, end: int) -> bytes:
        """Names all of so many leading tokens."""
        number, rest = divmod(end, self._chunk_tokens)
        return self.short_keys([end])[0] if rest else self.keys[number - 1] if number else self.root


class Epochs:
    """The weights stay the same through an epoch. Only the first one's keys can be shared."""

    def __init__(self, schedulers: Schedulers, tenant: bytes | None = None) -> None:
        """With a tenant, all requests are that one's."""
        self._tenant = tenant
        # All private keys come from this, so that an engine's ranks derive the same.
        self._secret = schedulers.decide(lambda: secrets.token_hex(16))
        self.epoch = 0
        self._epoch_secret = ""

    def renew(self) -> None:
        """Moves to keys that no other engine, and no later run, will ever derive."""
        self.epoch += 1
        self._epoch_secret = f"{self._secret} {self.epoch}"

    def _tenant_of(self, salt: object) -> bytes:
        return self._tenant or tenant_of(str(salt or ""))

    def _root(self, context: object) -> bytes:
        """Starts a chain from what all its chunks depend on, such as an adapter."""
        return hashlib.sha256(repr((self._epoch_secret, context)).encode()).digest()
