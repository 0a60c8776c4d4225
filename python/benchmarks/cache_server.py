"""Runs the server of an engine's benchmark."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import telpher


@contextmanager
def telpher_server(ram_gib: int) -> Iterator[Path]:
    """Yields its socket."""
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "telpher.sock")
        command = [telpher.command_path(), "serve", f"--socket={socket}", f"--ram={ram_gib}GiB"]
        with subprocess.Popen(command) as server:
            try:
                yield socket
            finally:
                server.terminate()
