from pathlib import Path

import pytest

import telpher
from telpher.connector.server import socket_path
from telpher.connector.settings import Settings, read_settings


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
        ({"tenant": "tag:abc"}, "32 hexadecimal digits"),
        ({"tenant": ""}, "not empty"),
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
