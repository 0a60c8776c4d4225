"""Names a LoRA adapter by its weights, as far as the scheduler can know which ones the workers hold."""

import secrets

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from ._identity import engine_start_ns
from ._log import logger
from ._weights import Checkpoint


class Adapters:
    """Workers read an adapter when they please and tell nobody, so only files that stand still prove its weights."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._private = secrets.token_hex(16)
        self._first_seen: dict[str, tuple[Checkpoint, str | None]] = {}
        self._first_path: dict[int, str] = {}
        self._confused_paths: set[str] = set()

    def name(self, adapter: LoRARequest) -> str | None:
        """Returns None if the weights cannot be known. Such requests are neither loaded nor stored."""
        try:
            self._check_id(adapter)
            fingerprint = self._fingerprint(adapter.lora_path)
        except (OSError, ValueError) as cause:
            logger.warning_once("Telpher does not cache the LoRA at %s: %s", adapter.lora_path, str(cause))
            return None
        lora = self._config.lora_config
        applied = lora and (lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora)
        return repr((fingerprint or (self._private, adapter.lora_int_id), applied, adapter.is_3d_lora_weight))

    def _check_id(self, adapter: LoRARequest) -> None:
        """Workers know an adapter by its id alone, so once an id has had two paths, either may get the other's KV."""
        first = self._first_path.setdefault(adapter.lora_int_id, adapter.lora_path)
        if first != adapter.lora_path:
            self._confused_paths |= {first, adapter.lora_path}
        if adapter.lora_path in self._confused_paths:
            raise ValueError("it has shared an id with an adapter at another path")

    def _fingerprint(self, path: str) -> str | None:
        """Returns None for files that are newer than the engine: the workers may have read what was there before."""
        checkpoint = Checkpoint.find(path)
        if path not in self._first_seen:
            is_new = checkpoint.changed_since(engine_start_ns(self._config))
            self._first_seen[path] = checkpoint, None if is_new else checkpoint.fingerprint()
        first, fingerprint = self._first_seen[path]
        if checkpoint != first:
            raise ValueError("its files changed while vLLM ran")
        return fingerprint
