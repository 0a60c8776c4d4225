import json
import logging
import os
import tempfile
from pathlib import Path

import patience
import pytest
from conftest import _need
from servers import Server

# vLLM must not report usage, or probe an outside address to learn its own.
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    # Two ranks have to fit on two cores.
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)


class ModuleThatNeedsVllm(pytest.Module):
    def collect(self):
        _need("vllm")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleThatNeedsVllm.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    patience.set_deadlines(*patience.VLLM, patience.STEP, assign=monkeypatch.setattr)


@pytest.fixture
def force(monkeypatch):
    """Returns a function that makes every hit in RAM load one way, or with None as the connector sees fit."""
    from telpher.connector.ways import Timetable, Way

    return lambda way: monkeypatch.setattr(Timetable, "forced", way and Way(way))


@pytest.fixture
def other_server(tmp_path):
    """That of a second host."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder, "telpher.sock"), tmp_path / "other chunks")
        yield server
        server.stop()


@pytest.fixture
def model(tmp_path):
    """The files of a model that nothing will load."""
    folder = tmp_path / "model"
    folder.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 50000, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "pytorch_model.bin").write_bytes(b"first weights")
    return folder


@pytest.fixture
def start(model, server):
    """Returns a function that starts an Engine on the test's model and server."""
    from .engine import Engine

    engines = []

    def start(**options):
        settings = {"server": str(server.socket), "chunk_tokens": 64, "prefill_tokens_per_second": 1}
        engines.append(Engine(model, settings | options.pop("settings", {}), **options))
        return engines[-1]

    yield start
    server.resume()
    for engine in engines:
        engine.close()


@pytest.fixture
def start_real(server):
    """Returns a function that starts a RealEngine on the test's server."""
    from .real import RealEngine

    engines = []

    def start(model, **options):
        engines.append(RealEngine(model, {"server": str(server.socket), "prefill_tokens_per_second": 1}, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def warnings(monkeypatch, request):
    """The connector's warnings so far, or its lines from the level that is given as a parameter."""
    from telpher.connector import log
    from telpher.vllm import _log

    lines = []

    def note(record):
        if record.levelno >= getattr(request, "param", logging.WARNING):
            lines.append(record.getMessage())
        return True

    # Not a handler: a process's first engine configures logging, which takes those off all of vLLM's loggers.
    for logger in log.logger, _log.logger:
        monkeypatch.setattr(logger, "filters", [note])
    return lines
