import logging
from functools import cache

logger = logging.getLogger("telpher")


@cache
def warn_once(message: str, *arguments: object) -> None:
    logger.warning(message, *arguments, stacklevel=2)


def warn_of_reset(digest: str) -> None:
    logger.warning(
        "Telpher has moved this engine to fresh keys, and erased nothing: what it stored before remains in the cache, "
        "and hits in other engines and after a restart. `telpher forget --identity %s` erases it",
        digest[:16],
    )
