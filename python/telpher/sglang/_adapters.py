"""Names each LoRA adapter by the weights that SGLang has read for it, wherever those came from."""

import hashlib
from typing import Any

import torch

from ..connector.lockstep import Schedulers
from ..connector.log import logger
from ._fields import digest

# These say where an adapter came from.
_WHERE_FROM = ("base_model_name_or_path", "revision", "peft_version")


class Adapters:
    """SGLang's tree knows an adapter by its id, which must only ever mean one thing."""

    def __init__(self, manager: Any, schedulers: Schedulers) -> None:
        self._manager = manager
        self._schedulers = schedulers
        self._names: dict[str, str | None] = {}
        for adapter_id in manager.loras if manager else ():
            self.note(adapter_id)

    def note(self, adapter_id: str) -> None:
        """Is for when SGLang has been asked to read one, and has yet to use it."""
        adapter = self._manager and self._manager.loras.get(adapter_id)
        names = self._schedulers.gather(None if adapter is None else self._fingerprint(adapter))
        if any(names) and (name := " ".join(map(str, dict.fromkeys(names)))) != self._names.setdefault(
            adapter_id, name
        ):
            self._refuse(adapter_id, "it has had other weights under the same id")

    def context(self, request: Any) -> tuple[str, str] | None:
        """Returns the client's extra key and the adapter's name, or None if the request is not to be cached."""
        extra_key, adapter_id = request.extra_key or "", request.lora_id or ""
        # The tree has only the two joined, in which an id is 32 digits.
        if not adapter_id and extra_key[-32:] in self._names:
            self._refuse(
                extra_key[-32:], "a request's extra_key ends in its id, so SGLang may give either the other's KV"
            )
            return None
        name = self._names.get(adapter_id) if adapter_id else ""
        return None if name is None else (extra_key.removesuffix(adapter_id), name)

    def _refuse(self, adapter_id: str, cause: str) -> None:
        if self._names[adapter_id] is not None:
            logger.warning("Telpher no longer caches the LoRA %s: %s", adapter_id, cause)
        self._names[adapter_id] = None

    def _fingerprint(self, adapter: Any) -> str:
        manager, config = self._manager, adapter.config
        settings = {name: value for name, value in config.hf_config.items() if name not in _WHERE_FROM}
        applied = sorted(manager.target_modules), manager.experts_shared_outer_loras
        fingerprint = hashlib.sha256(digest((settings, config.added_tokens_config, adapter.scaling, applied)).encode())
        tables = [*(layer.weights for layer in adapter.layers), adapter.embedding_layers]
        for number, table in enumerate([*tables, adapter.added_tokens_embeddings]):
            for name in sorted(table):
                # It may be a view of its file or of a trainer's memory, which SGLang reads only when it is used.
                tensor = table[name] = table[name] if table[name].is_pinned() else table[name].detach().clone()
                fingerprint.update(repr((number, name, tuple(tensor.shape), tensor.dtype)).encode())
                fingerprint.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return fingerprint.hexdigest()
