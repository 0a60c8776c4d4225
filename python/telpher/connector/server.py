"""Finds the host's `telpher serve` for some directories, and starts it if there is none."""

import fcntl
import hashlib
import os
import stat
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from .. import Cache, Error, UnavailableError, command_path
from .log import logger, warn_once
from .settings import Settings

_START_SECONDS = 60
_LOOKOUT_SECONDS = 10


def socket_path(settings: Settings) -> Path:
    if settings.server:
        return settings.server
    # Not TMPDIR: engines that were launched differently still have to meet.
    places: list[Path | str] = [*settings.dir, *filter(None, [settings.s3])]
    name = hashlib.sha256(b"\0".join(map(os.fsencode, places))).hexdigest()[:16]
    return Path(f"/tmp/telpher-{os.getuid()}/{name}.sock")


class Place(NamedTuple):
    """Processes in one place reach one server. A host's name would not tell: containers may share it, or not."""

    machine: str
    mounts: str
    socket: Path

    @classmethod
    def here(cls, settings: Settings) -> "Place":
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(machine, str(Path("/proc/self/ns/mnt").readlink()), socket_path(settings))


def connect(settings: Settings) -> Cache:
    return Cache(server=socket_path(settings).as_uri(), server_may_be_down=True, compression=settings.compression)


def disconnect(cache: Cache) -> None:
    """A slow or lost server must not fail the engine's shutdown."""
    try:
        cache.close()
    except Error as error:
        logger.warning("Telpher could not keep every chunk: %s", error)


class Lookout:
    """Warns for as long as the server cannot be reached, from a thread: an idle engine takes no steps."""

    def __init__(self, cache: Cache, settings: Settings, report: Callable[[bool], None]) -> None:
        """Reports whether the server answers: at once, and from its thread whenever that changes."""
        self._cache = cache
        self._report = report
        self._socket = socket_path(settings)
        self._closed = threading.Event()
        self._is_down: bool | None = None
        self._look()
        threading.Thread(target=self._keep_looking, name="telpher-lookout", daemon=True).start()

    def _keep_looking(self) -> None:
        while not self._closed.wait(_LOOKOUT_SECONDS):
            self._look()

    def _look(self) -> None:
        was_down, self._is_down = self._is_down, False
        try:
            self._cache.stats()
        except Error as error:
            self._is_down = True
            if not self._closed.is_set():
                logger.warning("Telpher caches nothing, since no server answers at %s: %s", self._socket, error)
        if was_down != self._is_down and not self._closed.is_set():
            self._report(not self._is_down)
        if was_down and not self._is_down:
            logger.info("Telpher has reached its server at %s", self._socket)

    def close(self) -> None:
        self._closed.set()


def ensure_server(settings: Settings) -> None:
    """Returns once a server answers. It outlives the engine, and so does its RAM tier."""
    socket = socket_path(settings)
    if not settings.dir and os.environ.get("TELPHER_DIR"):
        warn_once("Telpher's connector does not read TELPHER_DIR, and uses no directory without its 'dir'")
    _make_private(socket.parent)
    with socket.with_suffix(".start").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _answers(socket):
            logger.info("Telpher is using the server at %s, with the sizes that it was started with", socket)
            return
        _start(settings, socket)
    logger.info("Telpher started a server at %s. To stop it: kill $(cat %s)", socket, socket.with_suffix(".pid"))


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not this user's private directory: remove it, or set Telpher's 'server'")


def _answers(socket: Path) -> bool:
    try:
        Cache(server=socket).close()
    except UnavailableError:
        return False
    return True


def _start(settings: Settings, socket: Path) -> None:
    log = socket.with_suffix(".log")
    deadline = time.monotonic() + _START_SECONDS
    with log.open("ab") as output:
        logged = output.tell()
        # The shell leaves at once, which hides the server from the engine: that kills its descendants.
        shell = subprocess.run(
            ["/bin/sh", "-c", '"$@" >&2 & echo $!', "sh", *_command(settings, socket)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            env={name: value for name, value in os.environ.items() if name != "TELPHER_DIR"},
            start_new_session=True,
            check=True,
        )
    pid = int(shell.stdout)
    while not _answers(socket):
        if not _is_running(pid) or time.monotonic() > deadline:
            said = log.read_bytes()[logged:].decode(errors="replace").strip()
            raise UnavailableError(f"`telpher serve` (process {pid}) did not start: {said}")
        time.sleep(0.02)
    socket.with_suffix(".pid").write_text(f"{pid}\n")


def _command(settings: Settings, socket: Path) -> list[str]:
    flags = [("socket", socket), ("ram", settings.ram), ("capacity", settings.capacity), ("threads", settings.threads)]
    flags += [("dir", folder.as_uri()) for folder in settings.dir] + [("s3", settings.s3)]
    return [str(command_path()), "serve", *(f"--{name}={value}" for name, value in flags if value is not None)]


def _is_running(pid: int) -> bool:
    try:
        # A container's first process may never collect it.
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
