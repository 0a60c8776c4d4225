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

    def name(self, adapter: LoRARequest) -> str | None:
        """Returns None if the weights cannot be known. Such requests are neither loaded nor stored."""
        try:
            fingerprint = self._fingerprint(adapter.lora_path)
        except (OSError, ValueError) as cause:
            logger.warning_once("Telpher does not cache the LoRA at %s: %s", adapter.lora_path, str(cause))
            return None
        lora = self._config.lora_config
        applied = lora and (lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora)
        return repr((fingerprint or (self._private, adapter.lora_int_id), applied, adapter.is_3d_lora_weight))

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
