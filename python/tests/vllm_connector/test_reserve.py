"""What a worker takes of its GPU is set aside at the start, however the server grows later."""

from unittest import mock

import pytest
from support import eventually

from telpher.connector.settings import read_settings
from telpher.vllm._reserve import reserve

from .engine import prompt
from .rank import Rank


class RankOnAGpu(Rank):
    def make_model(self, config):
        reserve(self, read_settings(config.kv_transfer_config.kv_connector_extra_config, 1))
        return super().make_model(config)


@pytest.fixture
def cuda():
    with mock.patch("telpher.vllm._reserve.CudaRTLibrary") as library:
        yield library.return_value


@pytest.mark.parametrize(("host_gib", "kept_mib"), [(2048, 530), (30, 320)])
def test_the_reserve_covers_as_much_growth_as_the_host_allows(start, cuda, host_gib, kept_mib):
    with mock.patch("psutil.virtual_memory", return_value=mock.Mock(total=host_gib << 30)):
        start(make_rank=RankOnAGpu)
    cuda.cudaMalloc.assert_called_once_with(kept_mib << 20)
    cuda.cudaFree.assert_called_once_with(cuda.cudaMalloc.return_value)


def test_a_server_that_outgrows_the_reserve_counts_as_down(start, server, cuda, warnings, monkeypatch):
    monkeypatch.setattr("telpher.connector.reserve._GROWTH_BYTES", 32 << 20)
    monkeypatch.setattr("telpher.connector.server._LOOKOUT_SECONDS", 0.05)
    engine = start(make_rank=RankOnAGpu, enable_prefix_caching=False)
    server.stop()
    server.start("--ram=128MiB")
    eventually(lambda: any("has 128 MiB of RAM" in line and "room for 96 MiB" in line for line in warnings))
    assert [engine.ask(prompt(200)) for _ in range(2)] == [0, 0]
    assert (engine.counts["failed_stores"], engine.counts["failed_loads"]) == (2, 0)
    server.stop()
    server.start("--ram=96MiB")
    eventually(lambda: engine.ask(prompt(200)) == 192)
