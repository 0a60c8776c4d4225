"""Finds every place from which an engine has read weights, and fingerprints them together."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from ..connector.weights import UnprovableError, branch_moved_since, unreadable_weights
from ._checkpoints import Checkpoint
from ._fields import digest

# Each rank reads its own files, and takes a tensor that is too small for it with only a warning.
BY_RANK_LOADERS = frozenset({"sharded_state", "runai_streamer_sharded"})
# These loaders read the model's folder, and nothing else.
_FILE_LOADERS = frozenset(
    {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "gguf", "bitsandbytes"}
    | {"runai_streamer", *BY_RANK_LOADERS}
)
# Modules that read a subfolder of the model without telling vLLM's loader, or whose processor does.
SUBFOLDER_READERS = {"MimoAudioEncoder": "audio_tokenizer/*", "FunAudioChatDiscreteEncoder": "speech_tokenizer/*"}
# Modules with a tensor that no checkpoint holds. This one is made from the tokenizer's vocabulary.
DERIVED_TENSORS = {"NgramHashState": "token_map"}


def model_configs(config: VllmConfig) -> list[ModelConfig]:
    """A draft model's layers have pages too."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return [config.model_config] + ([draft] if draft and draft is not config.model_config else [])


def load_formats(config: VllmConfig) -> set[str]:
    return {_load_config(config, model).load_format for model in model_configs(config)}


def fingerprint_weights(config: VllmConfig, models: Sequence[torch.nn.Module], started_ns: int) -> str:
    """Raises ValueError if the models' own folders cannot be read, and UnprovableError for anything else in doubt."""
    modules = [module for model in models for module in model.modules()]
    try:
        checkpoints = [_find_own(config, model, _patterns(modules)) for model in model_configs(config)]
        words = [checkpoint.fingerprint() for checkpoint in checkpoints]
    except (OSError, ValueError) as cause:
        raise unreadable_weights(config.model_config.model, cause) from cause
    for model, checkpoint in zip(model_configs(config), checkpoints, strict=True):
        words += _choice_of_files(_load_config(config, model), checkpoint)
    try:
        for checkpoint in _find_secondary(config, modules, started_ns):
            if checkpoint not in checkpoints:
                checkpoints.append(checkpoint)
                words.append(checkpoint.fingerprint())
    except (OSError, ValueError) as cause:
        raise UnprovableError(f"it cannot fingerprint the model's other weights: {cause}") from cause
    if any(checkpoint.changed_since(started_ns) for checkpoint in checkpoints):
        raise UnprovableError("the model's files changed while vLLM started")
    return " ".join([*words, *_derived_tensors(modules)])


def fingerprint_companions(config: VllmConfig, started_ns: int) -> dict[str, str]:
    """Takes the small files beside the weights that say how to read those, or media. Raises UnprovableError."""
    fields = {}
    for prefix, model in zip(("", "draft."), model_configs(config), strict=False):
        patterns = {"*quant*.json": model.quantization, "*processor*.json": model.is_multimodal_model}
        try:
            checkpoint = _find_own(config, model, ())
            for path in (path for wanted in patterns if patterns[wanted] for path in checkpoint.folder.glob(wanted)):
                fields[prefix + path.name] = digest(path.read_bytes())
                if not checkpoint.from_hub and path.stat().st_ctime_ns >= started_ns:
                    raise OSError(f"{path} changed while vLLM started")
        except (OSError, ValueError) as cause:
            raise UnprovableError(f"it cannot fingerprint the model's settings: {cause}") from cause
    return fields


def _load_config(config: VllmConfig, model: ModelConfig) -> LoadConfig:
    own = model is not config.model_config and config.speculative_config.draft_load_config
    return own or config.load_config


def _patterns(modules: Sequence[torch.nn.Module]) -> list[str]:
    asked = [pattern for module in modules for pattern in getattr(module, "allow_patterns_overrides", None) or ()]
    return asked + [SUBFOLDER_READERS[name] for module in modules if (name := _kind(module)) in SUBFOLDER_READERS]


def _find_own(config: VllmConfig, model: ModelConfig, patterns: Sequence[str]) -> Checkpoint:
    load = _load_config(config, model)
    if load.load_format not in _FILE_LOADERS or model.model_weights:
        raise ValueError(f"they come from {model.model_weights or f'the {load.load_format!r} loader'}")
    checkpoint = Checkpoint.find(model.model, model.revision, load.download_dir, patterns=patterns)
    checkpoint.check_commit(getattr(model.hf_config, "_commit_hash", None))
    return checkpoint


def _choice_of_files(load: LoadConfig, checkpoint: Checkpoint) -> list[str]:
    """A folder may hold weights in several formats, and nothing makes them equal."""
    words = []
    # Where the "mistral" loader finds files, "auto" takes the same.
    if load.load_format not in ("auto", "mistral") and checkpoint.has_several_formats():
        words.append(load.load_format)
    if pattern := load.model_loader_extra_config.get("pattern"):
        words.append(pattern)
    return words


def _find_secondary(config: VllmConfig, modules: Sequence[torch.nn.Module], started_ns: int) -> Iterator[Checkpoint]:
    for module in modules:
        for source in getattr(module, "secondary_weights", ()):
            name, subfolder = source.model_or_path, source.subfolder or ""
            patterns = source.allow_patterns_overrides or ()
            checkpoint = Checkpoint.find(name, source.revision, config.load_config.download_dir, subfolder, patterns)
            snapshot = checkpoint.folder.parents[len(Path(subfolder).parts) - 1] if subfolder else checkpoint.folder
            # vLLM pins the model's own repository to a commit, and no other.
            pinned = name == config.model_config.model and source.revision == config.model_config.revision
            if checkpoint.from_hub and not pinned and branch_moved_since(snapshot, source.revision, started_ns):
                raise ValueError(f"{name} moved to another commit while vLLM started")
            yield checkpoint


def _derived_tensors(modules: Sequence[torch.nn.Module]) -> Iterator[str]:
    for module in modules:
        if name := DERIVED_TENSORS.get(_kind(module)):
            yield hashlib.sha256(repr(getattr(module, name).tolist()).encode()).hexdigest()


def _kind(module: torch.nn.Module) -> str:
    return type(module).__name__
