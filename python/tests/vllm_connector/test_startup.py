"""Refusals, the server's life beside vLLM, and forked workers."""

import sys
from pathlib import Path

import psutil
import pytest
from servers import started_socket, stats
from support import eventually, run
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

from .engine import prompt
from .layers import FULL, MAMBA, SINK


def test_vllms_own_offload_beside_our_settings(start):
    with pytest.raises(ValueError, match="--kv-offloading-size"):
        start(kv_offloading_size=4)


def test_a_server_on_which_nothing_listens(start, server, warnings, monkeypatch):
    monkeypatch.setattr("telpher.connector.server._LOOKOUT_SECONDS", 0.01)
    server.stop()
    start()
    assert str(server.socket) in warnings[0]
    eventually(lambda: len(warnings) > 3)


def setting(path, value):
    section, name = path.split(".")
    return {"adjust": lambda config: setattr(getattr(config, section), name, value)}


def add_hrm_texts_layer(config):
    with set_current_vllm_config(config):
        PrefillPrefixLMAttention(2, 64, 1.0, prefix="model.layers.0.attn")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transfer": {"kv_load_failure_policy": "fail"}}, '"kv_load_failure_policy": "recompute"'),
        ({"transfer": {"kv_load_failure_policy": "fail"}, "beside": [None]}, "top level"),
        ({"settings": {"chunk_tokens": 100}}, "100 tokens are no multiple of the blocks of 16"),
        (setting("parallel_config.prefill_context_parallel_size", 2), "prefill context parallelism, since"),
        (setting("attention_config.use_non_causal", True), "depends on later tokens"),
        ({"adjust": add_hrm_texts_layer}, "depends on later tokens"),
        ({"layers": [SINK]}, "SinkFullAttentionManager"),
        ({"layers": [FULL, MAMBA], "enable_prefix_caching": False}, "--enable-prefix-caching"),
        ({"load_format": "dummy"}, "the 'dummy' loader. Set its 'weights'"),
    ],
)
def test_refusals(start, options, message):
    with pytest.raises(ValueError, match=message):
        start(**options)


def test_the_started_server_outlives_its_engine(start, cache_dir):
    settings = {"server": None, "dir": str(cache_dir), "ram": "32MiB"}
    first = start(settings=settings)
    first.ask(prompt(200))
    first.close()
    pid = int(started_socket(cache_dir).with_suffix(".pid").read_text())
    assert pid not in [child.pid for child in psutil.Process().children(recursive=True)]
    assert start(settings=settings | {"dir": f"{cache_dir}/../{cache_dir.name}/"}).ask(prompt(200)) == 192
    figures = stats(started_socket(cache_dir))
    assert (figures.ram_hits, figures.disk_hits, figures.ram_capacity_bytes) == (3, 0, 32 << 20)


def test_forked_workers(model, server):
    # Here the library is loaded already, so this takes a new interpreter.
    tests = Path(__file__).parents[1]
    done = run(sys.executable, "-m", f"{__package__}.forked", model, server.socket, cwd=tests, timeout=900)
    assert done.stdout.splitlines()[-1] == "0 192"
