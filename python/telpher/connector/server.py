"""Finds the host's `telpher serve` for some directories, starts it if there is none, and keeps it running."""

import fcntl
import hashlib
import json
import logging
import os
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from .. import Cache, Error, UnavailableError, command_path
from .log import logger, warn_once
from .settings import Settings

_LOOKOUT_SECONDS = 10
# A server that keeps failing is started again after a pause that doubles from the first of these to the second.
_LEAST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
# One that was told to stop may be part of a host, a container or a unit that is stopping, with the engine.
_STOPPED_SECONDS = 30.0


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


def connect(settings: Settings, most_ram_bytes: int = 0) -> Cache:
    """Where this process has called ensure_server, the server is kept running until disconnect.

    A server with more RAM than most_ram_bytes, unless that is 0, counts as down.
    """
    socket = socket_path(settings)
    cache = Cache(
        server=socket.as_uri(),
        server_may_be_down=True,
        max_server_ram_bytes=most_ram_bytes,
        compression=settings.compression,
    )
    if settings.server is None and socket in _ensured:
        _keepers[cache] = closed = threading.Event()
        weakref.finalize(cache, closed.set)
        if use := _uses.pop(socket, None):
            _connected_uses[cache] = use
        threading.Thread(target=_keep, args=(socket, closed), name="telpher-keeper", daemon=True).start()
    return cache


def disconnect(cache: Cache) -> None:
    """A slow or lost server must not fail the engine's shutdown."""
    if closed := _keepers.pop(cache, None):
        closed.set()
    try:
        cache.close()
    except Error as error:
        logger.warning("Telpher could not keep every chunk: %s", error)
    if use := _connected_uses.pop(cache, None):
        use.end()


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


class _Use:
    """Tells engines that start of one that has yet to connect, or to reconnect. They would take its server for idle."""

    def __init__(self, socket: Path) -> None:
        descriptor = os.open(socket.with_suffix(".users"), os.O_RDONLY | os.O_CREAT, 0o600)
        self.end = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


class _Server(NamedTuple):
    """How a server was started, and its process if that can be seen."""

    program: str
    flags: list[str]
    variables: dict[str, str]
    folder: str
    process: psutil.Process | None = None

    def ensure(self, *flags: str, to_use: Path | None = None) -> "_Server":
        """Returns the one that runs afterwards, which may be another's. to_use is the socket, at an engine's start."""
        program = self.program if os.access(self.program, os.X_OK) else command_path()
        with subprocess.Popen(
            [program, "ensure", *self.flags, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=self.variables,
            cwd=self.folder if os.access(self.folder, os.X_OK) else "/",
        ) as command:
            assert command.stdout
            # It uses the server until it is answered, which leaves no gap.
            if (said := command.stdout.read()).rstrip()[-1:].isdigit() and to_use:
                _uses[to_use] = _Use(to_use)
            complaints = command.communicate("\n")[1]
        if command.returncode:
            raise UnavailableError(f"Telpher's server did not start: {complaints.strip().removeprefix('telpher: ')}")
        *lines, pid = said.splitlines()
        for record in map(json.loads, lines):
            logger.log(logging.INFO if record["level"] == "INFO" else logging.WARNING, "%s", record["msg"])
        for line in complaints.splitlines():
            warn_once("Telpher's server says: %s", line.removeprefix("telpher: warning: "))
        with suppress(psutil.Error, ValueError):
            process = psutil.Process(int(pid))
            its_flags = process.cmdline()[1:]
            its_flags.remove("serve")
            return _Server(process.exe(), its_flags, process.environ(), process.cwd(), process)
        return self._replace(process=None)

    def is_running(self) -> bool:
        with suppress(psutil.Error):
            # A container's first process may never collect it.
            return bool(self.process and self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE)
        return False


_ensured: dict[Path, _Server] = {}
_keepers: weakref.WeakKeyDictionary[Cache, threading.Event] = weakref.WeakKeyDictionary()
_uses: dict[Path, _Use] = {}
_connected_uses: weakref.WeakKeyDictionary[Cache, _Use] = weakref.WeakKeyDictionary()


def ensure_server(settings: Settings) -> None:
    """Returns once a server answers, or it has warned of what is in the way. Only its own settings make it raise.

    The server outlives the engine, and so does its RAM tier.
    """
    socket = socket_path(settings)
    if not settings.dir and os.environ.get("TELPHER_DIR"):
        warn_once("Telpher's connector does not read TELPHER_DIR, and uses no directory without its 'dir'")
    values = [("socket", socket), ("ram", settings.ram), ("capacity", settings.capacity), ("threads", settings.threads)]
    values += [("dir", folder.as_uri()) for folder in settings.dir] + [("s3", settings.s3)]
    flags = [f"--{name}={value}" for name, value in values if value is not None]
    variables = {name: value for name, value in os.environ.items() if name != "TELPHER_DIR"}
    _ensured[socket] = _Server(str(command_path()), flags, variables, os.curdir).ensure(to_use=socket)
    log, pid = socket.with_suffix(".log"), socket.with_suffix(".pid")
    logger.info("Telpher's server logs to %s. To stop it after the engines: kill $(cat %s)", log, pid)


def _keep(socket: Path, closed: threading.Event) -> None:
    """Starts a server whenever there is none, as the last one was: that may have taken over from this engine's."""
    server, pause = _ensured[socket], _LEAST_PAUSE
    while True:
        began = time.monotonic()
        while server.is_running():
            if closed.wait(_LEAST_PAUSE):
                return
        pause = min(2 * pause, _LONGEST_PAUSE) if time.monotonic() - began < 2 * pause else 0
        # A server that is told to stop removes its socket, and a crash or a successor leaves it.
        if server.process and not socket.exists():
            logger.warning("Telpher's server at %s has stopped, and is started again in %d s", socket, _STOPPED_SECONDS)
            deadline = time.monotonic() + _STOPPED_SECONDS
            while time.monotonic() < deadline and not socket.exists() and not closed.wait(_LEAST_PAUSE):
                pass
        if closed.wait(pause):
            return
        pause = max(pause, _LEAST_PAUSE)
        try:
            server = _ensured[socket] = server.ensure("--restart")
        except (Error, OSError) as error:
            logger.warning("Telpher has no server at %s, and keeps trying: %s", socket, error)
            server = server._replace(process=None)
