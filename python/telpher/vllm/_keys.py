"""Derives the keys of a request's chunks. vLLM's block hashes may be seeded at random, so they are not used."""

import math

import numpy as np
import numpy.typing as npt
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import generate_lookahead_block_hash_extra_keys
from vllm.v1.request import Request

from ..connector.keys import Chain, Epochs
from ..connector.lockstep import ALONE, Schedulers
from ._adapters import Adapters
from ._internals import token_array
from ._media import is_named_by_client


class KeyChain(Chain):
    # The root has an adapter by its weights, whatever it is called.
    names_adapter = False

    def __init__(
        self,
        request: Request,
        root: bytes,
        tenant: bytes,
        chunk_tokens: int,
        lookahead: int,
        private_from: float,
        secret: bytes,
    ) -> None:
        """The chunks that reach the token at private_from, and so all after them, get the secret into their keys."""
        super().__init__(root, tenant, chunk_tokens, lookahead)
        self._request = request
        self._private_from = private_from
        self._secret = secret

    def with_adapters_name(self) -> "KeyChain":
        chain = KeyChain(
            self._request, self.root, self.tenant, self._chunk_tokens, self._lookahead, self._private_from, self._secret
        )
        chain.names_adapter = True
        return chain

    def known_tokens(self) -> int:
        return int(self._request.num_tokens) - self._lookahead

    def _is_text(self) -> bool:
        request = self._request
        return not (request.mm_features or request.prompt_is_token_ids) and request.prompt_embeds is None

    def _tokens(self, start: int, end: int) -> npt.NDArray[np.int64]:
        # vLLM's own slices make an object of each token. Its array cannot grow while this view of it lasts.
        with memoryview(token_array(self._request)) as view:
            return np.array(view[start:end], dtype=np.int64)

    def _extras(self, start: int, end: int, next_media: int) -> tuple[bytes, int]:
        request, seen = self._request, end + self._lookahead
        # These are the cache salt, the media's hashes and places, and a digest of any embeddings.
        extras, next_media = generate_lookahead_block_hash_extra_keys(request, start, end, seen, next_media)
        if request.lora_request and not self.names_adapter:
            extras = tuple(extra for extra in extras if extra[0] != "lora")
        is_token = request.prompt_is_token_ids and request.prompt_is_token_ids[start:seen]
        content = repr((extras, is_token)).encode()
        return content + self._secret if seen > self._private_from else content, next_media


class KeySpace(Epochs):
    """Starts each chain from what all its chunks depend on: the adapter, and the epoch."""

    def __init__(
        self, config: VllmConfig, chunk_tokens: int, schedulers: Schedulers = ALONE, tenant: bytes | None = None
    ) -> None:
        super().__init__(schedulers, tenant)
        self._config = config
        self._chunk_tokens = chunk_tokens
        self.adapters = Adapters(config, self._secret, schedulers)
        self._media_epoch = 0
        # With both of these off, vLLM names media by a counter instead of their contents.
        media = config.model_config.multimodal_config
        self._hashes_media = bool(config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb))
        self._receives_embeddings = bool(config.ec_transfer_config and config.ec_transfer_config.is_ec_consumer)
        if config.weight_transfer_config is not None:
            # Its files are often just a place holder for a trainer's weights.
            self.renew()

    def renew_media(self) -> None:
        """Gives up the keys of those media that only vLLM's encoder cache ties to their embeddings."""
        self._media_epoch += 1

    def start(self, request: Request) -> KeyChain | None:
        """Returns None for a request whose KV its keys could not vouch for."""
        if (root := self.root(request)) is None:
            return None
        # After the first epoch, the encoder cache may hold the embeddings of earlier weights.
        doubts_all = self.epoch > 0 or self._receives_embeddings
        doubtful = [media for media in request.mm_features if doubts_all or is_named_by_client(media)]
        private_from = min((media.mm_position.offset for media in doubtful), default=math.inf)
        lookahead = self._config.num_hash_lookahead_tokens
        secret = f"{self._secret} {self._media_epoch}".encode()
        tenant = self._tenant_of(request.cache_salt)
        return KeyChain(request, root, tenant, self._chunk_tokens, lookahead, private_from, secret)

    def root(self, request: Request) -> bytes | None:
        # A streaming session takes tokens back.
        if request.resumable or (request.mm_features and not self._hashes_media):
            return None
        adapter = self.adapters.name(request.lora_request) if request.lora_request else ""
        return None if adapter is None else self._root(adapter)
