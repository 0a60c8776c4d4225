"""Writes settings as an identity's fields, which people read, and which reach every tier and peer."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

_LONGEST = 64
# A table with more entries than this is one field.
_MOST_ENTRIES = 100
# Configurations have these for a choice among a few words. Any other text might be a secret.
_CHOICE = re.compile(r"(type|types|_act|activation|architectures|method|format|strategy|scheme)$")


class Spelling:
    def __init__(self, normalize: Callable[[object], object]) -> None:
        """normalize turns a value into tuples of plain values, or raises TypeError."""
        self._normalize = normalize

    def digest(self, value: object) -> str:
        """Raises TypeError for a value, such as a function, that another process would not write alike."""
        return "#" + hashlib.sha256(repr(self._normalize(value)).encode()).hexdigest()[:32]

    def spell(self, value: object, is_choice: bool = False) -> str:
        """Shows numbers, and words if they are a choice. Values that differ are never spelt alike."""
        plain = self._normalize(value)
        return repr(plain) if _may_show(plain, is_choice) and len(repr(plain)) <= _LONGEST else self.digest(value)

    def spell_table(self, name: str, value: object) -> Iterator[tuple[str, str]]:
        """Yields a field for each entry of nested dictionaries."""
        if isinstance(value, Mapping) and 0 < len(value) <= _MOST_ENTRIES and all(map(_is_name, value)):
            for key, item in value.items():
                yield from self.spell_table(f"{name}.{key}", item)
        else:
            yield name, self.spell(value, bool(_CHOICE.search(name)))

    def agreed(self, values: Sequence[str]) -> str:
        """Takes each worker's value of a field."""
        return values[0] if len(set(values)) == 1 else self.digest(values)

    def agreed_fields(self, workers: Sequence[Mapping[str, str]]) -> dict[str, str]:
        """A worker that lacks a field has the default, which makes other KV than if all had the setting."""
        names = sorted({name for fields in workers for name in fields})
        return {name: self.agreed([fields.get(name, "") for fields in workers]) for name in names}


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _may_show(plain: object, is_choice: bool) -> bool:
    if isinstance(plain, tuple):
        return all(_may_show(item, is_choice) for item in plain)
    if isinstance(plain, str):
        return is_choice and bool(re.fullmatch(r"[\w.-]*", plain, re.ASCII))
    return plain is None or isinstance(plain, bool | int | float)
