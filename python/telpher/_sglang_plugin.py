"""Every SGLang process loads this, whether it uses Telpher or not. Only one that does imports the connector."""

import sys
from typing import Any

_SCHEDULER = "sglang.srt.managers.scheduler"


def register() -> None:
    # Registering would import the scheduler into processes that do without it.
    if _SCHEDULER in sys.modules:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{_SCHEDULER}.Scheduler.init_memory_pools", _before_pools, HookType.BEFORE)


def _before_pools(scheduler: Any) -> None:
    config = getattr(scheduler.server_args, "unified_cache_external_linker_config", None) or {}
    if config.get("linker_module_path") == "telpher.sglang" and scheduler.enable_unified_cache_external_linker:
        from .sglang._reserve import reserve

        reserve(scheduler, config)
