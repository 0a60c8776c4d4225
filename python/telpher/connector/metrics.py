"""The counters of a connector, which its engine publishes."""

from .jobs import Running
from .ways import Way

COUNTERS = {
    "loads": "Loads that succeeded on every rank.",
    "loads_within_step": "Those of the loads that began and ended within the step that read them.",
    "loads_joining_step": "Those that began earlier, and whose request joined a step before their end was known.",
    "loaded_tokens": "Tokens that those loads covered.",
    "loaded_bytes": "Bytes of KV that those loads delivered, uncompressed.",
    "load_seconds": "Time from scheduling those loads to their end.",
    "failed_loads": "Loads that left tokens to be recomputed.",
    "declined_tokens": "Tokens that were recomputed because their tier was slower than that.",
    "stored_bytes": "Bytes of KV in the stores that succeeded on every rank, uncompressed.",
    "failed_stores": "Stores of which a chunk was dropped.",
    "handovers_sent": "Prefills that were answered with a ticket for a decode engine.",
    "handovers_received": "Loads of all that such a ticket promised.",
    "handovers_lost": "Loads of a ticket's chunks that left tokens to be recomputed.",
    "weight_checks": "Checks that the weights have not changed.",
    "refused_hints": "Hints of requests that were malformed, beyond a limit, or could not be carried out.",
}
# This one has the label `reason`. Among amounts, each reason has a name of its own, which begins with MISSED.
MISSES = "misses", "Requests that had to compute a chunk of their prompt, by the reason for the first."
MISSED = "missed_"
# This one is a gauge.
CONNECTED = "connected", "1 while Telpher's server answers, and otherwise 0."


def amounts_of(job: Running, way: Way, size: int, now: float) -> dict[str, float]:
    """Returns what a job of so many bytes adds to the counters at its end."""
    if job.hit is None:
        return {"failed_stores": 1} if job.failed else {"stored_bytes": size}
    if job.failed:
        return {"failed_loads": 1, "handovers_lost": job.hit.is_promised}
    return {
        "loads": 1,
        "loaded_tokens": job.hit.end - job.hit.start,
        "loaded_bytes": size,
        "load_seconds": now - job.began,
        "handovers_received": job.hit.is_promised,
        "loads_within_step": way is Way.WITHIN,
        "loads_joining_step": way is Way.JOINING,
    }
