"""Writes SGLang's settings as an identity's fields."""

import enum
from collections.abc import Mapping, Set
from pathlib import PurePath

import torch

from ..connector.spelling import Spelling


def _normalize(value: object) -> object:
    if isinstance(value, enum.Enum):
        return _normalize(value.value)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, PurePath | torch.dtype):
        return str(value)
    if isinstance(value, Mapping | Set):
        return tuple(sorted(map(_normalize, value.items() if isinstance(value, Mapping) else value), key=repr))
    if isinstance(value, list | tuple):
        return tuple(map(_normalize, value))
    raise TypeError(f"another process might not write a {type(value).__name__} alike")


_SPELLING = Spelling(_normalize)
digest, spell, spell_table = _SPELLING.digest, _SPELLING.spell, _SPELLING.spell_table
agreed_fields = _SPELLING.agreed_fields
