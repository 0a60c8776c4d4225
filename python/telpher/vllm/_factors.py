"""Finds the settings that decide an engine's KV and depart from their defaults, going by verdicts.txt."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.config.utils import normalize_value

from ..connector.verdicts import Factors, Verdict, describes_a_service
from ..connector.weights import fingerprint_as_of
from ._defaults import NO_DEFAULT, default_kernels, field_default, variable_default
from ._fields import VERDICTS, digest, spell
from ._log import logger
from ._models import is_quantised

_NAME_FILES = (
    "mm_encoder_fp8_scale_path",
    "hf_overrides.quantization_config_file",
    "eplb_config.initial_placement",
    "VLLM_TUNED_CONFIG_FOLDER",
)
# vLLM picks other kernels when these are set, even to their defaults.
_COUNT_WHEN_SET = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM", "VLLM_ROCM_USE_AITER_MOE")


class _Setting(NamedTuple):
    # A variable, or a path from VllmConfig such as "kernel_config.moe_backend".
    name: str
    # None if verdicts.txt does not know it.
    verdict: Verdict | None
    value: object
    default: object

    def is_for_adapters(self) -> bool:
        return self.name.startswith("lora_config.") or (self.name.startswith("VLLM_LORA_") and self.name in VERDICTS)


def engine_factors(config: VllmConfig, started_ns: int) -> Factors:
    factors = Factors({}, [])
    for setting in _departures(config, for_adapters=False):
        if (value := _provable_value(setting, started_ns)) is None:
            factors.unprovable.append(setting.name)
        else:
            factors.fields[setting.name] = value
    return factors


def adapter_settings(config: VllmConfig) -> dict[str, object]:
    """Returns those that decide only the KV of requests with an adapter. Its repr is the same in every process."""
    settings = _departures(config, for_adapters=True)
    # One that cannot be written down stands for this engine alone.
    return {setting.name: _written(setting.value) or config.instance_id for setting in settings}


def _departures(config: VllmConfig, for_adapters: bool) -> list[_Setting]:
    counted = _verdicts_that_count(config)
    kernels = default_kernels(config) if Verdict.ROUNDING in counted and not for_adapters else {}
    found = []
    for setting in *_fields(config, "", config.model_config, kernels, counted), *_variables(counted):
        if setting.is_for_adapters() != for_adapters or not _departs(setting):
            continue
        if setting.verdict is None:
            logger.warning_once(
                "Telpher does not know %s, so this engine shares chunks only with those that agree on it", setting.name
            )
        found.append(setting)
    return sorted(found, key=lambda setting: setting.name)


def _verdicts_that_count(config: VllmConfig) -> set[Verdict | None]:
    conditions = {
        Verdict.MEDIA: config.model_config.is_multimodal_model,
        Verdict.QUANTISED: is_quantised(config) or envs.VLLM_BATCH_INVARIANT,
        Verdict.ROUNDING: envs.VLLM_BATCH_INVARIANT,
    }
    return {None, Verdict.PRIVATE, Verdict.DECIDES} | {verdict for verdict, holds in conditions.items() if holds}


def _fields(
    owner: Any, path: str, model: ModelConfig, resolved: Mapping[str, object], counted: set[Verdict | None]
) -> Iterator[_Setting]:
    """resolved has the defaults that take the place of the declared ones."""
    model = owner if isinstance(owner, ModelConfig) else model
    for field in dataclasses.fields(owner):
        name, value = path + field.name, getattr(owner, field.name, NO_DEFAULT)
        listings = (f"{kind.__name__}.{field.name}" for kind in type(owner).__mro__)
        listed = next((listing for listing in listings if listing in VERDICTS), "")
        verdict = VERDICTS.get(listed)
        if verdict is Verdict.PART:
            if value is not None:
                yield from _fields(value, f"{name}.", model, getattr(resolved.get(field.name), "__dict__", {}), counted)
            continue
        if isinstance(value, Mapping):
            for key, item in value.items():
                if (own := VERDICTS.get(f"{listed}.{key}")) and own in counted:
                    yield _Setting(f"{name}.{key}", own, item, None)
        if verdict in counted:
            default = resolved[field.name] if field.name in resolved else field_default(field, model)
            yield _Setting(name, verdict, _without_listed_keys(value, listed), _without_listed_keys(default, listed))


def _without_listed_keys(value: object, listed: str) -> object:
    if not isinstance(value, Mapping):
        return value
    return {key: item for key, item in value.items() if f"{listed}.{key}" not in VERDICTS}


def _variables(counted: set[Verdict | None]) -> Iterator[_Setting]:
    listed = (name for name in VERDICTS if "." not in name)
    for name in {*listed, *(name for name in os.environ if name.startswith("VLLM_"))}:
        if (verdict := VERDICTS.get(name)) not in counted:
            continue
        if verdict and name in envs.environment_variables and name not in _COUNT_WHEN_SET:
            yield _Setting(name, verdict, getattr(envs, name), variable_default(name))
        elif verdict or not describes_a_service(name):
            yield _Setting(name, verdict, os.environ.get(name), None)


def _departs(setting: _Setting) -> bool:
    if setting.value is setting.default:
        return False
    return (written := _written(setting.value)) is None or written != _written(setting.default)


def _provable_value(setting: _Setting, started_ns: int) -> str | None:
    if setting.verdict is Verdict.PRIVATE:
        return None
    try:
        if setting.name.endswith(_NAME_FILES):
            return digest(fingerprint_as_of(Path(str(setting.value)), started_ns))
        if setting.verdict is None or isinstance(setting.value, Mapping):
            return digest(setting.value)
        return spell(setting.value, is_choice=True)
    except (OSError, TypeError):
        return None


def _written(value: object) -> str | None:
    """Returns None for a value, such as a function, that has no form which another process would give it too."""
    try:
        return repr(normalize_value(value))
    except TypeError:
        return None
