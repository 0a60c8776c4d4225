"""Speaks the `kv_transfer_params` with which a proxy takes a request from a prefill engine to a decode engine.

The prefill engine answers with a ticket, which says for how many tokens chunks are on their way. It comes back as a
client's input, so all that it can do is make a request wait for a while for the chunks of that request's own keys.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from vllm.config import KVTransferConfig
from vllm.v1.request import Request

from .. import Chunk
from ..connector.finder import Finder
from ..connector.hints import TTL
from ..connector.progress import Progress
from ._log import logger

# As long as vLLM's NIXL connector keeps a prefill's blocks.
_HOLD_SECONDS = 30
# Each takes a thread in every worker. Further requests load what has arrived.
MOST_WAITING = 256


class Handovers:
    def __init__(self, transfer: KVTransferConfig, digest: str, finder: Finder, is_alone: bool) -> None:
        """Beside other connectors the parameters are left to them, since only one may answer."""
        self._stores = is_alone and transfer.is_kv_producer
        self._loads = is_alone and transfer.is_kv_consumer
        self._identity = digest[:16]
        self._finder = finder

    def is_prefill(self, request: Request) -> bool:
        """Some proxies pass no parameters, and go by the engines' roles."""
        return self._stores and (not self._loads or _says(request, "do_remote_decode"))

    def is_decode(self, request: Request) -> bool:
        return self._loads and (not self._stores or _says(request, "do_remote_prefill"))

    def wants_ticket(self, request: Request) -> bool:
        return self._stores and _says(request, "do_remote_decode")

    def ticket(self, progress: Progress) -> dict[str, Any]:
        tokens = 0 if progress.has_gap else progress.handed_end
        ticket = {"identity": self._identity, "tokens": tokens, "seal": _seal(progress, tokens)}
        # A proxy puts these in place of the client's parameters, and the decode engine may store too.
        terms = {TTL: progress.hints.ttl_seconds} if progress.hints.ttl_seconds else {}
        terms |= {"max_offload_tokens": 0} if progress.hints.stores_nothing else {}
        return {"do_remote_prefill": True, "do_remote_decode": False, "telpher": ticket} | terms

    def has_ticket(self, request: Request) -> bool:
        says = self._loads and _says(request, "do_remote_prefill")
        return says and isinstance(request.kv_transfer_params.get("telpher"), dict)

    def promise(self, progress: Progress) -> int:
        """Returns how many tokens a ticket is good for: none once used, or if they might turn up in a barred tier."""
        if not self.has_ticket(progress.request) or progress.request.num_preemptions or progress.limits.barred_tiers:
            return 0
        ticket = progress.request.kv_transfer_params["telpher"]
        if ticket.get("identity") != self._identity:
            logger.warning_once(
                "A prefill engine's identity is not this engine's, %s, so Telpher recomputes its prompts. "
                "`telpher store ls` names the fields that differ",
                self._identity,
            )
            return 0
        tokens = ticket.get("tokens")
        if type(tokens) is not int or not 0 < tokens <= progress.chain.known_tokens():
            return 0
        # A batch of prompts has the ticket of its first, and either engine may have private keys.
        return tokens if ticket.get("seal") == _seal(progress, tokens) else 0

    def hold(self, chunks: Sequence[Chunk], tenant: bytes) -> None:
        self._finder.hold(chunks, tenant, _HOLD_SECONDS, until_loaded=True)


def _says(request: Request, name: str) -> bool:
    return bool((request.kv_transfer_params or {}).get(name))


def _seal(progress: Progress, tokens: int) -> str:
    """Tells whether two engines derive the same keys and tenant, without giving one away."""
    return hashlib.sha256(b"ticket" + progress.chain.tenant + progress.chain.last_key(tokens)).hexdigest()[:16]
