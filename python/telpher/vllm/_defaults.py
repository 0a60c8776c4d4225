"""Says what vLLM's settings are when nobody has touched them.

A default has to be one value, which follows from the rest of the identity. A wrong one then costs hits and no more.
"""

import copy
import dataclasses
import importlib.util
import os
from functools import cache
from types import SimpleNamespace
from typing import Any

import vllm.envs
from vllm.config import VllmConfig
from vllm.config.utils import replace
from vllm.platforms import current_platform

from ._internals import can_normalize_on_device
from ._log import logger

NO_DEFAULT = object()
_KERNEL_CHOICES = ("compilation_config", "kernel_config", "optimization_level", "performance_mode")


def field_default(field: "dataclasses.Field[Any]", model: Any) -> object:
    """model is the ModelConfig that the field belongs to, or else the target's."""
    # vLLM fills these in, and keeps no trace of whether the user did.
    match field.name:
        case "worker_cls" if current_platform.is_cpu():
            return "vllm.v1.worker.cpu_worker.CPUWorker"
        case "worker_cls":
            return "vllm.v1.worker.gpu_worker.Worker"
        case "all2all_backend":
            return "allgather_reducescatter"
        case "disable_custom_all_reduce":
            return current_platform.is_cpu() or not current_platform.use_custom_allreduce()
        case "mm_device_do_normalize":
            return can_normalize_on_device(model)
    return declared_default(field)


def declared_default(field: "dataclasses.Field[Any]") -> object:
    # Pydantic's own description of a field stands where the default would.
    declared: Any = field.default if hasattr(field.default, "default_factory") else field
    if callable(declared.default_factory) and declared.default_factory is not dataclasses.MISSING:
        return declared.default_factory()
    return NO_DEFAULT if declared.default is dataclasses.MISSING else declared.default


def default_kernels(config: VllmConfig) -> dict[str, object]:
    """Lets vLLM choose again what to compile and fuse, as it would have with no wishes. That depends on the model."""
    names = [field.name for field in dataclasses.fields(config) if field.name.endswith("_config")]
    try:
        parts = copy.deepcopy({name: getattr(config, name) for name in names if name not in _KERNEL_CHOICES})
        parts["model_config"].enforce_eager = False
        fresh = {f.name: declared_default(f) for f in dataclasses.fields(config) if f.name in _KERNEL_CHOICES}
        plain = replace(config, **parts, **fresh)
    except Exception as cause:
        logger.warning("Telpher cannot tell vLLM's default kernels, and takes them all as chosen: %r", cause)
        return {}
    return {name: getattr(plain, name) for name in fresh}


def variable_default(name: str) -> object:
    return _unset_envs().environment_variables[name]()


@cache
def _unset_envs() -> Any:
    """Is a copy of vllm.envs that sees an empty environment. Other threads may be reading the real one."""
    spec = vllm.envs.__spec__
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.os = SimpleNamespace(environ={}, getenv=lambda name, default=None: default, path=os.path)
    return module
