"""Starts and ends one rank's jobs. No failure of a job gets out as an exception."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from .. import CancelledError, Chunk, Error, Job, Result
from .arrivals import Arrival
from .log import logger, warn_once


def submit(start: Callable[[list[Chunk]], Job], chunks: list[Chunk]) -> Job | None:
    try:
        return start(chunks)
    except Error as error:
        logger.warning("Telpher could not start a job: %s", error)
        return None


def errors_by_place(results: Sequence[Result]) -> dict[int, Error]:
    return {place: result.error for place, result in enumerate(results) if result.error}


def log_failures(errors: dict[int, Error]) -> None:
    if causes := [error for error in errors.values() if not isinstance(error, CancelledError)]:
        logger.warning("Telpher could not load %d chunks, which are recomputed: %s", len(causes), causes[0])


def log_drops(errors: dict[int, Error]) -> None:
    for kind in {type(error).__name__ for error in errors.values()}:
        # While the server is down, every store would say so.
        warn_once("Telpher dropped a store with %s, and only counts further ones", kind)


def end(jobs: Sequence[Job | Arrival], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for job in jobs:
        with suppress(TimeoutError):
            job.wait(max(0, deadline - time.monotonic()), check=False)
        job.cancel()
    for job in jobs:
        job.wait(check=False)


def wait_for_layer(loads: Sequence[tuple[Job, float]], layer: int) -> None:
    """Makes the current stream wait. Each load comes with the seconds that it may keep the host waiting."""
    for job, seconds in loads:
        try:
            job.wait_layer(layer, seconds)
        except (Error, TimeoutError) as error:
            logger.warning("Telpher gives up a load that holds up a step: %s", error)
            job.cancel()
            job.wait(check=False)
