"""Fingerprints the files from which an engine has read its weights."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from sglang.srt.environ import envs

from ..connector.weights import Files, UnprovableError, unreadable_weights

# Each rank has weights of its own.
BY_RANK_LOADERS = ("sharded_state", "dummy")
# These loaders read the model's folder, and nothing else.
_FILE_LOADERS = (
    *("auto", "pt", "safetensors", "instanttensor", "fastsafetensors", "mistral", "gguf", "bitsandbytes", "layered"),
    *("runai_streamer", "sharded_state"),
)


class Checkpoint(Files):
    @staticmethod
    def uses_modelscope() -> bool:
        return bool(envs.SGLANG_USE_MODELSCOPE.get())

    @staticmethod
    def memo_folder() -> Path:
        return Path(envs.SGLANG_CACHE_DIR.get(), "telpher").expanduser()


def engine_start_ns() -> int:
    """Returns a time before this scheduler read any file. Linux gives the time of its boot only in whole seconds."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - (psutil.Process().create_time() - psutil.boot_time())
    return time.time_ns() - int(age * 1e9)


def fingerprint_weights(arguments: Mapping[str, Any], config: Any, model: torch.nn.Module, started_ns: int) -> str:
    """Raises ValueError if the model's own folder cannot be read, and UnprovableError for anything else in doubt."""
    loader, modules = arguments["load_format"], list(model.modules())
    patterns = [pattern for module in modules for pattern in getattr(module, "allow_patterns_overrides", None) or ()]
    try:
        if loader not in _FILE_LOADERS or getattr(config, "model_weights", None):
            raise ValueError(f"they come from a remote store or the {loader!r} loader")
        files = Checkpoint.find(config.model_path, config.revision, arguments["download_dir"], patterns=patterns)
        files.check_commit(getattr(config.hf_config, "_commit_hash", None))
        words = [files.fingerprint()]
    except (OSError, ValueError) as cause:
        raise unreadable_weights(config.model_path, cause) from cause
    if any(getattr(module, "secondary_weights", None) for module in modules):
        raise UnprovableError("the model reads weights from a second place")
    if files.changed_since(started_ns):
        raise UnprovableError("the model's files changed while SGLang started")
    return " ".join([*words, loader] if files.has_several_formats() else words)
