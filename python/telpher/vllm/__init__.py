"""Telpher's KV connector for vLLM. docs/guide/first-hit.md is the manual."""

from ._versions import explaining_imports

with explaining_imports():
    from ._connector import TelpherConnector

__all__ = ["TelpherConnector"]


def __getattr__(name: str) -> object:
    # That flag makes vLLM replace the connector's name with one of these, and keep the module path.
    if name in ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector"):
        raise ValueError(
            f"--kv-offloading-size (kv_offloading_size) puts {name} in Telpher's place: remove that flag, "
            'and give the size to `telpher run` as --ram, or without that as "ram" in kv_connector_extra_config'
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
