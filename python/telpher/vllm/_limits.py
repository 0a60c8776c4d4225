"""Reads what a request's `kv_transfer_params` allow, under the names and rules of vLLM's own offload."""

import sys

from vllm.v1.kv_offload.base import Locality, Medium
from vllm.v1.request import Request

from .. import Tier
from ..connector.hints import Hints, read_hints
from ..connector.limits import Limits
from ..connector.settings import Settings
from ._internals import tier_filter
from ._log import logger

# RAM is missing since vLLM's filter, too, applies only to what lies behind its first tier.
_KINDS = {
    Tier.DISK: (Medium.STORAGE, Locality.LOCAL),
    Tier.PEER: (Medium.CPU, Locality.REMOTE),
    Tier.SHARED: (Medium.STORAGE, Locality.REMOTE),
    Tier.S3: (Medium.STORAGE, Locality.REMOTE),
}


def hints_of(request: Request, settings: Settings) -> Hints:
    return read_hints(request.kv_transfer_params, request.kv_hints, request.session_id, settings.most_pin_seconds)


def limits_of(request: Request, hints: Hints, prompt_only: bool) -> Limits:
    store_tokens = 0 if hints.stores_nothing else _tokens(request, "max_offload_tokens")
    barred: frozenset[Tier] = frozenset()
    if (wanted := (request.kv_transfer_params or {}).get("kv_load_tiers")) is not None:
        allows = tier_filter(wanted).allows
        barred = frozenset(tier for tier, kind in _KINDS.items() if not allows(*kind))
    return Limits(
        min(store_tokens, request.num_prompt_tokens) if prompt_only else store_tokens,
        _tokens(request, "max_load_tokens"),
        barred,
    )


def _tokens(request: Request, name: str) -> int:
    limit = (request.kv_transfer_params or {}).get(name)
    if type(limit) is int and limit >= 0:
        return limit
    if limit is not None:
        logger.warning("Telpher ignores a request's %s of %.40r, as vLLM does: want a whole number from 0", name, limit)
    return sys.maxsize
