"""Says how much of a GPU to keep from an engine, which sizes its cache before Telpher has taken any."""

import math
from typing import NamedTuple

import psutil

from .. import Cache, Error
from .log import logger
from .server import ensure_server, socket_path
from .settings import Settings

# The mover's scratch, its kernels, and the samples of the weights.
_FIXED_BYTES = 256 << 20
# The GPU's page tables take 8 bytes for each 4 KiB of the RAM tier, and a little for their directories.
_RAM_BYTES_PER_BYTE = 480
# A server may be replaced by a larger one while the engine runs.
_GROWTH_BYTES = 128 << 30
# PyTorch takes whole pages. It would put another tensor in the rest of one, and then never give the memory back.
_GPU_PAGE_BYTES = 2 << 20


class Reserve(NamedTuple):
    gpu_bytes: int
    # The largest RAM tier that this is enough for.
    most_ram_bytes: int


def size_reserve(settings: Settings) -> Reserve:
    most = _most_ram_bytes(settings)
    size = _FIXED_BYTES + math.ceil(most / _RAM_BYTES_PER_BYTE / _GPU_PAGE_BYTES) * _GPU_PAGE_BYTES
    logger.info("Telpher keeps %d MiB of the GPU from the engine, for up to %d GiB of RAM tier", size >> 20, most >> 30)
    return Reserve(size, most)


def _most_ram_bytes(settings: Settings) -> int:
    if settings.server is None:
        ensure_server(settings)
    whole = int(psutil.virtual_memory().total)
    try:
        with Cache(server=socket_path(settings).as_uri()) as cache:
            now = cache.stats().ram_capacity_bytes
    except Error:
        # The server may come up with any size.
        return whole
    # A container may be shown less than its host has.
    return now + (min(_GROWTH_BYTES, whole - now) if now < whole else _GROWTH_BYTES)
