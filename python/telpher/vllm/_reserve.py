"""Keeps GPU memory from vLLM's cache, which by default takes all that is free before any connector is made."""

from typing import Any

import psutil
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

from .. import Cache, Error
from ..connector.server import ensure_server, socket_path
from ..connector.settings import Settings
from ._log import logger

# The mover's scratch, its kernels, and the samples of the weights.
_FIXED_BYTES = 320 << 20
# The GPU's page tables take 8 bytes for each 4 KiB of the RAM tier, and a little for their directories.
_RAM_BYTES_PER_BYTE = 480


def reserve(worker: Any, settings: Settings) -> None:
    """Does nothing the second time. The memory is not PyTorch's, or vLLM would let PyTorch grow into it later."""
    reserved = _reservations(worker)
    if settings not in reserved:
        size = _FIXED_BYTES + _ram_bytes(settings) // _RAM_BYTES_PER_BYTE
        logger.info("Telpher keeps %d MiB of the GPU from vLLM's cache", size >> 20)
        reserved[settings] = CudaRTLibrary().cudaMalloc(size)


def release(worker: Any, settings: Settings) -> None:
    """Is for the moment before the memory is put to use."""
    reserved = _reservations(worker)
    if address := reserved.get(settings):
        CudaRTLibrary().cudaFree(address)
    reserved[settings] = None


def _reservations(worker: Any) -> dict[Settings, Any]:
    reserved: dict[Settings, Any] = vars(worker).setdefault("telpher_reservations", {})
    return reserved


def _ram_bytes(settings: Settings) -> int:
    if settings.server is None:
        ensure_server(settings)
    try:
        with Cache(server=socket_path(settings).as_uri()) as cache:
            return cache.stats().ram_capacity_bytes
    except Error:
        # The server may come up with any size.
        return int(psutil.virtual_memory().total)
