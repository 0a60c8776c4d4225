import logging
from functools import cache

logger = logging.getLogger("telpher")


@cache
def warn_once(message: str, *arguments: object) -> None:
    logger.warning(message, *arguments, stacklevel=2)
