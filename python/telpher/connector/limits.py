import sys
from dataclasses import dataclass

from .. import Tier


@dataclass(frozen=True)
class Limits:
    """What one request allows."""

    # Counted from the request's start.
    store_tokens: int = sys.maxsize
    # Counted from the end of what the engine has.
    load_tokens: int = sys.maxsize
    barred_tiers: frozenset[Tier] = frozenset()

    def may_ask_other_hosts(self) -> bool:
        return any(tier > Tier.DISK for tier in set(Tier) - self.barred_tiers)
