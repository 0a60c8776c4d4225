"""Names a LoRA adapter by its weights, as far as the scheduler can know which ones the workers hold."""

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from ._identity import engine_start_ns
from ._log import logger
from ._weights import Checkpoint


class Adapters:
    """Workers read an adapter when they please and tell nobody, so only files that stand still prove its weights."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._first_seen: dict[str, tuple[Checkpoint, str, bool]] = {}

    def name(self, adapter: LoRARequest) -> str | None:
        """Returns None if the weights cannot be known. Such requests are neither loaded nor stored."""
        try:
            checkpoint = Checkpoint.find(adapter.lora_path)
            if adapter.lora_path not in self._first_seen:
                is_new = checkpoint.changed_since(engine_start_ns(self._config))
                self._first_seen[adapter.lora_path] = checkpoint, checkpoint.fingerprint(), is_new
            first, fingerprint, is_new = self._first_seen[adapter.lora_path]
            if checkpoint != first:
                raise ValueError("its files changed while vLLM ran")
        except (OSError, ValueError) as cause:
            logger.warning_once("Telpher does not cache the LoRA at %s: %s", adapter.lora_path, str(cause))
            return None
        # The workers may have read what was there before, so no other engine or adapter may use these chunks.
        private = is_new and (self._config.instance_id, adapter.lora_int_id)
        lora = self._config.lora_config
        applied = lora and (lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora)
        return repr((fingerprint, private, applied, adapter.is_3d_lora_weight))
