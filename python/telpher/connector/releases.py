"""Compares an untried release of an engine with what a connector relies on."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping, Sequence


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
