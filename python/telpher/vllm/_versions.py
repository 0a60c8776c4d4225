"""Lets an untried release of vLLM run only if it still has what the connector relies on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import vllm

from ..connector.releases import find_changes
from ._log import logger

# Oldest first. CI runs each.
TRIED = ("0.35.0", "0.36.0")


def release() -> str:
    """Leaves out the kind of build, such as +cpu."""
    return str(vllm.__version__).partition("+")[0]


@contextmanager
def explaining_imports() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as cause:
        if release() in TRIED:
            raise
        raise ImportError(_refusal([str(cause)])) from cause


def check_release(relied_on: Mapping[str, Sequence[str]]) -> None:
    if release() in TRIED:
        return
    if causes := list(find_changes(relied_on)):
        raise ValueError(_refusal(causes))
    logger.warning_once(
        "Telpher is untried with vLLM %s. The parts of vLLM that it relies on are there, but it cannot tell whether "
        "they still mean the same. It has been tried with %s",
        vllm.__version__,
        " and ".join(TRIED),
    )


def _refusal(causes: Sequence[str]) -> str:
    return (
        f"Telpher does not work with vLLM {vllm.__version__}: {'; '.join(causes)}. "
        f"Use vLLM {' or '.join(TRIED)}, or a Telpher that supports this one"
    )
