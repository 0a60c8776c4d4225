from pathlib import Path

from vllm import envs

from ..connector.weights import Files


class Checkpoint(Files):
    @staticmethod
    def uses_modelscope() -> bool:
        return bool(envs.VLLM_USE_MODELSCOPE)

    @staticmethod
    def memo_folder() -> Path:
        return Path(envs.VLLM_CACHE_ROOT, "telpher")
