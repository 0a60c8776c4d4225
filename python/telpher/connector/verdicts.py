"""Reads a verdicts.txt, which says what each of an engine's settings does to the KV cache."""

import os
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

# Kubernetes gives a pod these for each Service in its namespace, after the Service's name.
_SERVICE_ENDINGS = r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)"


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


class Factors(NamedTuple):
    # Each setting's name and its value, or a digest where that might be a secret.
    fields: dict[str, str]
    # The settings that cannot be shown to be the same in another engine.
    unprovable: list[str]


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


LIBRARY_VERDICTS = dict(read_verdicts(Path(__file__).with_name("verdicts.txt")))


def describes_a_service(variable: str) -> bool:
    services = [name.removesuffix("_SERVICE_HOST") for name in os.environ if name.endswith("_SERVICE_HOST")]
    return any(re.fullmatch(re.escape(service) + _SERVICE_ENDINGS, variable) for service in services)
