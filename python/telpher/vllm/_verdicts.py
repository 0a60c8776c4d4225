"""Reads verdicts.txt, which says what each of vLLM's settings does to the KV cache."""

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


def read_verdicts() -> Iterator[tuple[str, Verdict]]:
    """Yields names such as "VLLM_PORT", "CacheConfig.block_size" and "VllmConfig.additional_config.some_key"."""
    text = Path(__file__).with_name("verdicts.txt").read_text()
    for verdict, names in re.findall(r"^\[(\w+)\] \S.*\n((?: +.*\n)+)", text, re.MULTILINE):
        owner = ""
        for word in names.split():
            if word.endswith(":"):
                owner = word[:-1]
            else:
                yield word if word.startswith("VLLM_") else f"{owner}.{word}", Verdict(verdict)


VERDICTS = dict(read_verdicts())
