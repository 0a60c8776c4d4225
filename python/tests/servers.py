"""Starts, stops and damages real servers."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from support import Child, eventually

import telpher


def stats(socket):
    with telpher.Cache(server=socket) as cache:
        return cache.stats()


def status(socket):
    with telpher.Cache(server=socket) as cache:
        return cache.status()


def chunks_by_tenant(socket):
    rows = (row for row in status(socket)["tenants"] if row["chunks"])
    return {telpher.NO_TENANT if r["tenant"] == "none" else bytes.fromhex(r["tenant"]): r["chunks"] for r in rows}


def forget(socket, tenant):
    with telpher.Cache(server=socket) as cache:
        return cache.forget(tenant=tenant)


def answers(socket):
    with suppress(telpher.UnavailableError):
        return stats(socket).dirs_indexing == 0
    return False


def chunk_files(folder):
    return sorted(folder.rglob("*.kv"))


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


class Server(Child):
    def __init__(self, socket, folder, *flags):
        self.socket, self.folder = socket, folder
        self.start(*flags)

    def start(self, *flags):
        flags = flags or (f"--dir={self.folder}", "--ram=64MiB")
        self.process = subprocess.Popen([telpher.command_path(), "serve", f"--socket={self.socket}", *flags])
        eventually(lambda: answers(self.socket))

    @property
    def pid(self):
        return self.process.pid

    def lose_all(self):
        self.kill()
        shutil.rmtree(self.folder)
        self.start()

    def stop(self):
        """Leaves every chunk in its file."""
        self.resume()
        self.process.terminate()
        self.process.wait()


def started_socket(folder):
    from telpher.connector.server import socket_path
    from telpher.connector.settings import read_settings

    return socket_path(read_settings({"dir": folder.as_uri()}, 1))


def has_ended(pid):
    with suppress(OSError):
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    return True


def freeze(pid):
    """Is for a server that is no child of this process."""
    (process := psutil.Process(pid)).suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def stop_at(socket):
    """Stops a server that an engine has started, as the manual says to."""
    if socket.exists():
        pid = int(socket.with_suffix(".pid").read_text())
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        eventually(lambda: has_ended(pid))
    for path in socket.parent.glob(f"{socket.stem}.*"):
        path.unlink(missing_ok=True)


def stop_started(folder):
    stop_at(started_socket(folder))
