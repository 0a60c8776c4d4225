"""Says how much of a GPU to keep from an engine, which sizes its cache before Telpher has taken any."""

import psutil

from .. import Cache, Error
from .log import logger
from .server import ensure_server, socket_path
from .settings import Settings

# The mover's scratch, its kernels, and the samples of the weights.
_FIXED_BYTES = 320 << 20
# The GPU's page tables take 8 bytes for each 4 KiB of the RAM tier, and a little for their directories.
_RAM_BYTES_PER_BYTE = 480


def bytes_to_reserve(settings: Settings) -> int:
    size = _FIXED_BYTES + _ram_bytes(settings) // _RAM_BYTES_PER_BYTE
    logger.info("Telpher keeps %d MiB of the GPU from the engine's cache", size >> 20)
    return size


def _ram_bytes(settings: Settings) -> int:
    if settings.server is None:
        ensure_server(settings)
    try:
        with Cache(server=socket_path(settings).as_uri()) as cache:
            return cache.stats().ram_capacity_bytes
    except Error:
        # The server may come up with any size.
        return int(psutil.virtual_memory().total)
