"""Reads a verdicts.txt, which says what each of an engine's settings does to the KV cache."""

import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path


class Verdict(Enum):
    PART = "part"
    HELD = "held"
    SHAPE = "shape"
    NAMED = "named"
    PRIVATE = "private"
    DECIDES = "decides"
    MEDIA = "media"
    QUANTISED = "quantised"
    ROUNDING = "rounding"
    HARMLESS = "harmless"


def read_verdicts(path: Path) -> Iterator[tuple[str, Verdict]]:
    """Yields names such as "SOME_VARIABLE", "SomeConfig.field" and "SomeConfig.field.some_key"."""
    text = path.read_text()
    for verdict, names in re.findall(r"^\[(\w+)\] \S.*\n((?: +.*\n)+)", text, re.MULTILINE):
        owner = ""
        for word in names.split():
            if word.endswith(":"):
                owner = word[:-1]
            else:
                yield word if word[0].isupper() else f"{owner}.{word}", Verdict(verdict)
