"""Keeps GPU memory from vLLM's cache, which by default takes all that is free before any connector is made."""

from typing import Any

from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

from ..connector.reserve import bytes_to_reserve
from ..connector.settings import Settings


def reserve(worker: Any, settings: Settings) -> None:
    """Does nothing the second time. The memory is not PyTorch's, or vLLM would let PyTorch grow into it later."""
    reserved = _reservations(worker)
    if settings not in reserved:
        reserved[settings] = CudaRTLibrary().cudaMalloc(bytes_to_reserve(settings))


def release(worker: Any, settings: Settings) -> None:
    """Is for the moment before the memory is put to use."""
    reserved = _reservations(worker)
    if address := reserved.get(settings):
        CudaRTLibrary().cudaFree(address)
    reserved[settings] = None


def _reservations(worker: Any) -> dict[Settings, Any]:
    reserved: dict[Settings, Any] = vars(worker).setdefault("telpher_reservations", {})
    return reserved
