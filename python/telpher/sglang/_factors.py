"""Finds the arguments and variables that decide an engine's KV and depart from their defaults, by verdicts.txt."""

import os
from collections.abc import Iterator, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.arg_utils import record_fields
from sglang.srt.environ import EnvField, envs

from ..connector.log import warn_once
from ..connector.verdicts import LIBRARY_VERDICTS, Factors, Verdict, describes_a_service, read_verdicts
from ..connector.weights import fingerprint_as_of
from ._fields import digest, spell

VERDICTS = LIBRARY_VERDICTS | dict(read_verdicts(Path(__file__).with_name("verdicts.txt")))
_NAME_FILES = ("ServerArgs.quantization_param_path", "ServerArgs.decrypted_config_file")


def verdict_of(name: str) -> Verdict | None:
    """A name's own verdict goes before a pattern's."""
    return VERDICTS.get(name) or next((VERDICTS[listed] for listed in VERDICTS if fnmatchcase(name, listed)), None)


def engine_factors(arguments: Any, conditions: Set[Verdict], started_ns: int) -> Factors:
    """Takes the arguments as the user gave them, and the verdicts that count for this engine only."""
    factors = Factors({}, [])
    for name, value in *_arguments(arguments), *_variables():
        verdict, field = verdict_of(name), name.removeprefix("ServerArgs.")
        try:
            if verdict is Verdict.PRIVATE:
                factors.unprovable.append(field)
            elif name in _NAME_FILES:
                factors.fields[field] = digest(fingerprint_as_of(Path(str(value)), started_ns))
            elif verdict is None:
                warn_once("Telpher shares chunks only with the engines that agree with this one on %s", field)
                factors.fields[field] = digest(value)
            elif verdict is Verdict.DECIDES or verdict in conditions:
                factors.fields[field] = spell(value, is_choice=True)
        except (OSError, TypeError):
            factors.unprovable.append(field)
    return factors


def _arguments(given: Any) -> Iterator[tuple[str, object]]:
    plain = type(given)(model_path=given.model_path)
    for field in record_fields(type(given)):
        if (value := getattr(given, field.name)) != getattr(plain, field.name):
            yield f"ServerArgs.{field.name}", value


def _variables() -> Iterator[tuple[str, object]]:
    """One that is set counts even at its default, since SGLang may then leave it as it is."""
    for name, text in sorted(os.environ.items()):
        is_sglangs = name.startswith(("SGLANG_", "SGL_")) or isinstance(getattr(envs, name, None), EnvField)
        if (is_sglangs or name in VERDICTS) and not describes_a_service(name):
            yield name, text
