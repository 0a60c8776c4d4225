"""Reads a connector's settings, under Telpher's names or llm-d's."""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from .. import NO_TENANT, tenant_of
from .hints import MOST_SECONDS
from .paths import read_path


@dataclass(frozen=True)
class Settings:
    """The texts make docs/reference/connector.md."""

    server: Annotated[Path | None, "The socket of a `telpher serve` that you run, in place of the next five."] = None
    dir: Annotated[tuple[Path, ...], "As `--dir` of `serve`: a directory, or a list with one for each drive."] = ()
    ram: Annotated[str | None, "As `--ram`."] = None
    capacity: Annotated[str | None, "As `--capacity`."] = None
    threads: Annotated[int | None, "As `--threads`."] = None
    s3: Annotated[str | None, "As `--s3`."] = None
    chunk_tokens: Annotated[
        int | None, "Tokens in a chunk, in whole blocks. Default: 256, or with recurrent layers one state's tokens."
    ] = None
    weights: Annotated[str | None, "Text that changes whenever the weights do, in place of their fingerprint."] = None
    prefill_tokens_per_second: Annotated[float | None, "How fast the engine recomputes. Default: measured."] = None
    offload_prompt_only: Annotated[bool, "Stores no generated tokens."] = False
    compression: Annotated[bool, "Compresses what it stores. Without, it still loads what others compressed."] = True
    tenant: Annotated[
        bytes | None, "The tenant of all requests: a name, `tag:DIGITS` or `tag:none`. Default: each one's cache salt."
    ] = None
    most_pin_seconds: Annotated[float, "The longest pin that a request may ask for. With 0, none may."] = 86400
    log_misses: Annotated[bool, "Logs why each request missed."] = False


def readers_of(ranks: int) -> dict[str, tuple[str, Callable[[Any], Any]]]:
    """Returns the field that each name sets, and what reads its value."""
    return {
        "server": ("server", lambda value: read_path(_text(value))),
        "dir": ("dir", _folders),
        "ram": ("ram", _size),
        "capacity": ("capacity", _size),
        "threads": ("threads", _count),
        "s3": ("s3", _text),
        "chunk_tokens": ("chunk_tokens", _count),
        "weights": ("weights", _text),
        "prefill_tokens_per_second": ("prefill_tokens_per_second", _positive),
        "offload_prompt_only": ("offload_prompt_only", _switch),
        "compression": ("compression", _switch),
        "tenant": ("tenant", _tenant),
        "most_pin_seconds": ("most_pin_seconds", _pin_seconds),
        "log_misses": ("log_misses", _switch),
        "shared_storage_path": ("dir", _folders),
        "block_size": ("chunk_tokens", _count),
        "threads_per_gpu": ("threads", lambda value: _count(value) * ranks),
        "max_staging_memory_gb": ("ram", lambda value: str(math.ceil(_positive(value) * 2**30))),
    }


def read_settings(given: Mapping[str, Any], ranks: int) -> Settings:
    """Raises ValueError, naming the setting and its value, for whatever it cannot use."""
    readers = readers_of(ranks)
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, value in given.items():
        if name not in readers:
            raise ValueError(f"Telpher has no setting {name!r}: remove it, or use one of {', '.join(readers)}")
        field, read = readers[name]
        if field in names:
            raise ValueError(f"Telpher's settings {names[field]!r} and {name!r} mean the same: keep one")
        try:
            values[field], names[field] = read(value), name
        except ValueError as wanted:
            raise ValueError(f"Telpher's setting {name!r} is {value!r}: want {wanted}") from None
    for field in "dir", "ram", "capacity", "threads", "s3":
        if field in names and "server" in names:
            raise ValueError(f"Telpher's setting {names[field]!r} is the named server's to set: remove it, or 'server'")
    return Settings(**values)


def _text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("a string that is not empty")
    return value


def _tenant(value: Any) -> bytes:
    """Reads it as the command's flags do."""
    if not (text := _text(value)).startswith("tag:"):
        return tenant_of(text)
    if not re.fullmatch("tag:(none|[0-9a-fA-F]{32})", text):
        raise ValueError("a name, tag:none, or tag: and 32 hexadecimal digits")
    return NO_TENANT if text == "tag:none" else bytes.fromhex(text[4:])


def _switch(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def _folders(value: Any) -> tuple[Path, ...]:
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths:
        raise ValueError("a path, or a list that is not empty")
    return tuple(sorted({read_path(_text(path), is_directory=True).resolve() for path in paths}))


def _size(value: Any) -> str:
    """Leaves units to `telpher serve`, which knows them."""
    try:
        return _text(value) if isinstance(value, str) else str(_count(value))
    except ValueError:
        raise ValueError('a number of bytes, or a size such as "64GiB"') from None


def _positive(value: Any) -> float:
    try:
        # llm-d's examples write numbers as strings.
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise ValueError("a number above 0")
    return number


def _pin_seconds(value: Any) -> float:
    with suppress(ValueError):
        return 0 if str(value) == "0" else min(_count(value), MOST_SECONDS)
    raise ValueError("a whole number from 0")


def _count(value: Any) -> int:
    if not (number := _positive(value)).is_integer():
        raise ValueError("a whole number")
    return int(number)
