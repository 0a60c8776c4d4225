"""Keeps GPU memory from vLLM's cache, which by default takes all that is free before any connector is made."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary

from ..connector.reserve import size_reserve
from ..connector.settings import Settings


@dataclass
class _Reservation:
    address: Any = None
    most_ram_bytes: int = 0


def reserve(worker: Any, settings: Settings) -> None:
    """Does nothing the second time. The memory is not PyTorch's, or vLLM would let PyTorch grow into it later."""
    reserved = _reservations(worker)
    if settings not in reserved:
        size, most = size_reserve(settings)
        reserved[settings] = _Reservation(CudaRTLibrary().cudaMalloc(size), most)


def most_ram_bytes(worker: Any, settings: Settings) -> int:
    """Returns the largest RAM tier that there is room for, or 0 for any."""
    return _reservations(worker).get(settings, _Reservation()).most_ram_bytes


def release(worker: Any, settings: Settings) -> None:
    """Is for the moment before the memory is put to use."""
    reservation = _reservations(worker).setdefault(settings, _Reservation())
    if reservation.address:
        CudaRTLibrary().cudaFree(reservation.address)
    reservation.address = None


def _reservations(worker: Any) -> dict[Settings, _Reservation]:
    reserved: dict[Settings, _Reservation] = vars(worker).setdefault("telpher_reservations", {})
    return reserved
