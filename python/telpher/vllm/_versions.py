"""Lets an untried release of vLLM run only if it still has what the connector relies on."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import vllm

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


def find_changes(relied_on: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for path, members in relied_on.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as cause:
            yield f"it cannot find {path} ({cause})"
            continue
        names = _names_of(owner)
        for member in members:
            name = member.partition("(")[0]
            if name not in names:
                yield f"{owner.__name__} has no {name}"
            elif name != member and (found := _declaration(owner, name)) != member:
                yield f"{owner.__name__} has {found} in place of {member}"


def _names_of(owner: type) -> set[str]:
    """An instance's attributes show only in the code of its methods."""
    names = set(dir(owner))
    for kind in owner.__mro__:
        names.update(inspect.get_annotations(kind))
        for method in filter(inspect.isfunction, vars(kind).values()):
            names.update(inspect.unwrap(method).__code__.co_names)
    return names


def _declaration(owner: type, name: str) -> str:
    if not callable(method := getattr(owner, name, None)):
        return f"a plain {name}"
    return f"{name}({', '.join(given for given in inspect.signature(method).parameters if given != 'self')})"
