"""The server that a connector starts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import started_socket, stop_started

import telpher
from telpher.connector.server import ensure_server, socket_path
from telpher.connector.settings import read_settings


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


def test_engines_that_start_together_share_one_server(cache_dir):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ensure_server, [read_settings({"dir": str(cache_dir), "ram": "32MiB"}, 1)] * 6))
    said = started_socket(cache_dir).with_suffix(".log").read_text()
    assert said.count("msg=serving") == 1
    assert "another server" not in said


def test_a_server_that_cannot_start_says_why(cache_dir):
    with pytest.raises(telpher.UnavailableError, match='"lots" is not a size'):
        ensure_server(read_settings({"dir": str(cache_dir), "ram": "lots"}, 1))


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
