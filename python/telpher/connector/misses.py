"""Says why a request has had to compute a chunk of its prompt."""

from .. import Miss
from .hints import Hints
from .log import logger
from .progress import Outcome, Progress

_SERVERS = {miss: miss.name.lower() for miss in Miss if miss}
REASONS = (*_SERVERS.values(), "too_short", "declined", "not_allowed", "load_failed", "uncacheable")


def note_offer(progress: Progress, longest: int, most: int) -> None:
    """Takes how far a hit could reach in this engine, and how far it may for this request. Only one try counts."""
    if not progress.was_admitted and (hit := progress.hit) and (found := progress.found):
        cached = max(hit.end, found.leading_chunks() * progress.geometry.chunk_tokens)
        progress.outcome = Outcome(cached, hit.end - hit.start, _reason(progress, longest, most))


def _reason(progress: Progress, longest: int, most: int) -> str:
    hit, found, geometry = progress.hit, progress.found, progress.geometry
    assert hit is not None
    assert found is not None
    if hit.end < hit.available:
        return "declined"
    if hit.end >= min(geometry.longest_hit(longest), len(progress.chain.keys) * geometry.chunk_tokens):
        # The engine's own cache has the first blocks of many a short prompt, such as a chat's template.
        lacks_more = not progress.chain.keys and hit.end == hit.start <= longest - geometry.aligned_tokens
        return "too_short" if lacks_more or not hit.end else ""
    if not found.miss or hit.end >= geometry.longest_hit(most):
        return "not_allowed"
    barred, number = progress.limits.barred_tiers, hit.end // geometry.chunk_tokens
    if barred and any(found.tier(group, number) in barred for group in range(len(found.tiers))):
        return "not_allowed"
    return _SERVERS[found.miss]


def final_outcome(progress: Progress | None) -> Outcome:
    if progress is None:
        return Outcome(miss="uncacheable")
    return progress.outcome if progress.may_load else progress.outcome._replace(loaded=0, miss="load_failed")


def log_outcome(request_id: str, prompt_tokens: int, outcome: Outcome, hints: Hints, logs_misses: bool) -> None:
    if hints.explain or (logs_misses and outcome.miss):
        said = f"missed: {outcome.miss}" if outcome.miss else "did not miss"
        logger.info(
            "Telpher loaded %d of %d prompt tokens for request %.80r, which %s",
            *(outcome.loaded, prompt_tokens, request_id, said),
        )
