"""Settings, refusals, the server that the connector starts, and forked workers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import eventually, run
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

import telpher
from telpher.connector.server import ensure_server, socket_path
from telpher.connector.settings import Settings, read_settings

from .engine import prompt
from .layers import FULL, MAMBA, SINK
from .servers import started_socket, stats, stop_started


def test_llm_ds_settings():
    theirs = {"shared_storage_path": "/kv/", "block_size": 256, "threads_per_gpu": "64", "max_staging_memory_gb": 1.5}
    assert read_settings(theirs, 2) == Settings(dir=(Path("/kv"),), chunk_tokens=256, threads=128, ram=str(3 << 29))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec_name": "SharedStorageOffloadingSpec"}, "no setting 'spec_name'"),
        ({"block_size": 64, "chunk_tokens": 64}, "'block_size' and 'chunk_tokens' mean the same"),
        ({"server": "/s", "shared_storage_path": "/kv"}, "'shared_storage_path' is the named server's"),
        ({"threads": True}, "'threads' is True"),
        ({"chunk_tokens": 0}, "'chunk_tokens' is 0"),
        ({"chunk_tokens": 1.5}, "whole number"),
        ({"max_staging_memory_gb": "nan"}, "is 'nan'"),
        ({"ram": None}, "'ram' is None"),
        ({"dir": ["/kv", ""]}, "not empty"),
        ({"dir": []}, "not empty"),
        ({"capacity": 0}, "'capacity' is 0"),
        ({"server": "$XDG_RUNTIME_DIR/telpher.sock"}, "variables"),
        ({"offload_prompt_only": "no"}, "true or false"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        read_settings(settings, 1)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("~/kv", "kv"),
        ("kv", "work/kv"),
        ("./~", "work/~"),
        ("file://{}/k%20v", "k v"),
        ("FILE://localhost{}/%24kv", "$kv"),
        ("file:{}/kv", "kv"),
        ("{}/a,b:c", "a,b:c"),
    ],
)
def test_a_path_is_used_as_meant(tmp_path, monkeypatch, text, meant):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    text = text.format(tmp_path)
    assert read_settings({"dir": text}, 1).dir == (tmp_path / meant,)
    assert socket_path(read_settings({"server": text}, 1)) == tmp_path / meant
    telpher.Cache(dirs=text, ram_bytes=1 << 20).close()
    assert (tmp_path / meant).is_dir(), "the library reads it in the same way"


@pytest.mark.parametrize(
    "text",
    [
        *(" kv", "kv\r", "\ufeffkv", '"kv"', "\u201ckv\u201d", "$HOME/kv", "kv/$(POD)", "{{ .Values.dir }}", "--ram"),
        *("s3://bucket", "nfs://host/kv", "file://mnt/kv", "file:///kv?a", "file:///100%", "~no-such-user/kv"),
        *("a,./b", "a:./b", "a ~/b", '["a"]', "nvme*/kv", "nvme{0,1}/kv"),
    ],
)
def test_a_path_that_would_become_another_is_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"setting 'dir' is .*: want"):
        read_settings({"dir": text}, 1)
    with pytest.raises(telpher.InvalidError):
        telpher.Cache(dirs=text, ram_bytes=1 << 20)


def test_a_started_server_gets_the_paths_that_were_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TELPHER_SHARED_DIR", "shared")
    monkeypatch.setenv("TELPHER_SHARED_CAPACITY", "1GiB")
    folder = tmp_path / "$kv"
    try:
        ensure_server(read_settings({"dir": folder.as_uri(), "ram": "32MiB"}, 1))
    finally:
        stop_started(folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["$kv", "shared"]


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


def test_engines_that_start_together_share_one_server(cache_dir):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ensure_server, [read_settings({"dir": str(cache_dir), "ram": "32MiB"}, 1)] * 6))
    said = started_socket(cache_dir).with_suffix(".log").read_text()
    assert said.count("msg=serving") == 1
    assert "another server" not in said


def test_a_server_that_cannot_start_says_why(cache_dir):
    with pytest.raises(telpher.UnavailableError, match='"lots" is not a size'):
        ensure_server(read_settings({"dir": str(cache_dir), "ram": "lots"}, 1))


def test_forked_workers(model, server):
    # Here the library is loaded already, so this takes a new interpreter.
    tests = Path(__file__).parents[1]
    done = run(sys.executable, "-m", f"{__package__}.forked", model, server.socket, cwd=tests, timeout=900)
    assert done.stdout.splitlines()[-1] == "0 192"


def test_a_bucket_reaches_the_server_and_gets_one_of_its_own(cache_dir, monkeypatch):
    for name, value in ("ACCESS_KEY_ID", "id"), ("SECRET_ACCESS_KEY", "key"), ("EC2_METADATA_DISABLED", "true"):
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = read_settings({"dir": str(cache_dir), "ram": "32MiB", "s3": "not a URL"}, 1)
    socket = socket_path(settings)
    assert socket != started_socket(cache_dir)
    with pytest.raises(telpher.UnavailableError, match="the S3 URL: want s3://bucket"):
        ensure_server(settings)
    for path in socket.parent.glob(f"{socket.stem}.*"):
        path.unlink()
