import os

import pytest
from conftest import _need

# SGLang must not probe an outside address to learn its own.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
# Its own checks find a slot or a lock that the connector has lost.
os.environ.update(SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK="1", SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE="1")
if "cuda" not in os.environ.get("TELPHER_REQUIRE", "").split(","):
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_NCCL_SO_PATH="none", SGLANG_CPU_OMP_THREADS_BIND="0|0")
    os.environ.update(TORCHDYNAMO_DISABLE="1")


class ModuleThatNeedsSglang(pytest.Module):
    def collect(self):
        _need("sglang")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleThatNeedsSglang.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Returns a function that gives the folder of a small random model."""
    from functools import cache

    from .models import save_model

    return cache(lambda kind="llama", seed=0: save_model(tmp_path_factory.mktemp(kind), kind, seed))


@pytest.fixture
def start(models, server, tmp_path):
    """Returns a function that starts an Engine on the test's server."""
    from .engine import Engine

    engines = []

    def start(model=None, settings=(), **options):
        settings = {"server": str(server.socket), "chunk_tokens": 64, "prefill_tokens_per_second": 1} | dict(settings)
        settings = {name: value for name, value in settings.items() if value is not None}
        engines.append(Engine(model or models(), settings, tmp_path / f"engine{len(engines)}", **options))
        return engines[-1]

    yield start
    server.resume()
    for engine in engines:
        engine.close()
