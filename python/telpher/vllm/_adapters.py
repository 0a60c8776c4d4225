"""Names a LoRA adapter by its weights, for as long as the workers can have read no others."""

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from ..connector.lockstep import Schedulers
from ._checkpoints import Checkpoint
from ._factors import adapter_settings
from ._identity import engine_start_ns
from ._log import logger
from ._messages import AdapterRead


class Adapters:
    """Workers know an adapter by its id, and vLLM's prefix cache by its path. Each must only ever mean one thing."""

    def __init__(self, config: VllmConfig, secret: str, schedulers: Schedulers) -> None:
        self._config = config
        self._schedulers = schedulers
        lora = config.lora_config
        self._applied = lora and (
            lora.lora_dtype,
            lora.target_modules,
            lora.enable_tower_connector_lora,
            *adapter_settings(config).items(),
        )
        self._private = secret
        self._first_path: dict[int, str] = {}
        self._first_files: dict[str, Checkpoint] = {}
        self._first_contents: dict[str, str] = {}
        self._fingerprints: dict[str, str | None] = {}
        self._compared: set[str] = set()
        self._refusals: dict[str, str] = {}

    def name(self, adapter: LoRARequest) -> str | None:
        """Returns None if the weights cannot be known. Such requests are neither loaded nor stored."""
        return self._schedulers.unanimous(self._name(adapter))

    def _name(self, adapter: LoRARequest) -> str | None:
        try:
            fingerprint = self._fingerprint(adapter)
        except (OSError, ValueError) as cause:
            logger.warning_once("Telpher does not cache the LoRA at %s: %s", adapter.lora_path, str(cause))
            return None
        return repr((fingerprint or (self._private, adapter.lora_int_id), self._applied, adapter.is_3d_lora_weight))

    def note(self, read: AdapterRead) -> None:
        """Takes what a worker has read, or what a request would have it read."""
        first_path = self._first_path.setdefault(read.adapter_id, read.path)
        if read.path != first_path:
            for path in first_path, read.path:
                self._refusals[path] = "it has shared an id with an adapter at another path"
        elif read.files is None:
            self._refusals[read.path] = "a worker has taken its weights from something other than those files"
        elif isinstance(read.files, str):
            if read.files != self._first_contents.setdefault(read.path, read.files):
                self._refusals[read.path] = "its files differ between hosts, or changed while vLLM ran"
        elif read.files != self._first_files.setdefault(read.path, read.files):
            self._refusals[read.path] = "its files changed while vLLM ran"

    def _fingerprint(self, adapter: LoRARequest) -> str | None:
        """Returns None for files that are newer than the engine."""
        path = adapter.lora_path
        files = Checkpoint.find(path)
        self.note(AdapterRead(adapter.lora_int_id, path, files))
        if path in self._first_contents and path not in self._refusals and path not in self._compared:
            self._compared.add(path)
            self.note(AdapterRead(adapter.lora_int_id, path, files.fingerprint()))
        if path in self._refusals:
            raise ValueError(self._refusals[path])
        if path not in self._fingerprints:
            is_new = files.changed_since(engine_start_ns(self._config))
            self._fingerprints[path] = None if is_new else files.fingerprint()
        return self._fingerprints[path]
