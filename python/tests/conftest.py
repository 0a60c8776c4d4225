import gc
import importlib
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import pytest
import support
from peer import Peer
from servers import Server, stop_started

import telpher

# A script's background job starts with SIGINT ignored, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish() -> None:
    """With an engine imported, a full collection would stop every thread for a second."""
    gc.freeze()


def _need(part: str) -> ModuleType:
    """Returns the module of an optional part: `torch`, `transformers`, `vllm`, `sglang`, or `cuda` (torch).

    If the part is missing, the test is skipped, or fails when the comma list TELPHER_REQUIRE names it.
    """
    try:
        module = importlib.import_module("torch" if part == "cuda" else part)
        if part != "cuda" or module.cuda.is_available():
            return module
        reason = "PyTorch sees no GPU"
    except ImportError as error:
        reason = str(error)
    return missing(part, reason)


def missing(part: str, reason: str) -> NoReturn:
    if part in os.environ.get("TELPHER_REQUIRE", "").split(","):
        pytest.fail(f"TELPHER_REQUIRE names {part}, but: {reason}", pytrace=False)
    pytest.skip(f"no {part}: {reason}", allow_module_level=True)


@pytest.fixture(scope="session")
def need() -> Callable[[str], ModuleType]:
    return _need


@pytest.fixture
def ram_cache() -> Iterator[telpher.Cache]:
    with telpher.Cache(ram_bytes=support.RAM_BYTES) as cache:
        yield cache


@pytest.fixture
def ram_server() -> Iterator[Server]:
    # Not tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder, "socket"), None, f"--ram={support.RAM_BYTES}")
        yield server
        server.kill()


@pytest.fixture
def agent() -> Iterator[telpher.transfer.Agent]:
    with telpher.transfer.Agent("test") as agent:
        yield agent


@pytest.fixture
def peer() -> Iterator[Peer]:
    with Peer() as peer:
        yield peer


@pytest.fixture
def server(tmp_path):
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder, "telpher.sock"), tmp_path / "chunks")
        yield server
        server.stop()


@pytest.fixture
def cache_dir(tmp_path):
    """A directory for which the connector starts its own server."""
    folder = tmp_path / "kv cache"
    yield folder
    stop_started(folder)
