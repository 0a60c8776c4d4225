"""The server that a connector starts."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from servers import answers, freeze, has_ended, started_socket, stop_at, stop_started
from support import attach, chunks, eventually, keys, random_pages, run

import telpher
from telpher.connector import server as module
from telpher.connector.server import connect, disconnect, ensure_server, socket_path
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


class Engine:
    """Does with the server what a connector does."""

    def __init__(self, folders, **settings):
        self.settings = read_settings({"dir": folders, "ram": "32MiB"} | settings, 1)
        self.socket = socket_path(self.settings)
        ensure_server(self.settings)
        threads = set(threading.enumerate())
        self.cache = connect(self.settings)
        [self._keeper] = [thread for thread in set(threading.enumerate()) - threads if thread.name == "telpher-keeper"]
        self.pages = random_pages()
        self.namespace, self.worker = attach(self.cache, self.pages)

    @property
    def pid(self):
        return int(self.socket.with_suffix(".pid").read_text())

    def sizes(self):
        with suppress(telpher.UnavailableError):
            figures = self.cache.stats()
            return figures.ram_capacity_bytes >> 20, figures.disk_capacity_bytes >> 20
        return None, None

    def store(self):
        self.worker.store(chunks(range(16)), wait=True).wait()
        self.cache.flush()

    def hits(self):
        return self.namespace.lookup(keys(4)).prefix == 4

    def disconnect(self):
        disconnect(self.cache)
        # It may be starting a server.
        eventually(lambda: not self._keeper.is_alive())

    def close(self, others=0):
        self.disconnect()
        eventually(lambda: status(self.socket)["clients"] == others)


def status(socket):
    return json.loads(run(telpher.command_path(), "status", "--json", "--server", socket).stdout)


@pytest.fixture
def start(cache_dir):
    engines = []

    def start(folders=cache_dir, **settings):
        engines.append(Engine(folders, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.disconnect()
    for engine in engines:
        stop_at(engine.socket)


def kill(engine):
    pid = engine.pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: engine.pid != pid)


def test_a_killed_server_comes_back(start, caplog):
    engine = start()
    engine.store()
    for _ in range(2):
        caplog.clear()
        kill(engine)
        eventually(engine.hits)
        eventually(lambda: f"Telpher's server at {engine.socket} had ended" in caplog.text)


def test_a_server_comes_back_as_its_successor_was(start, cache_dir):
    engine = start()
    command = [telpher.command_path(), "serve", "--replace", "--socket", engine.socket, "--dir", cache_dir.name]
    with subprocess.Popen([*command, "--ram", "48MiB"], cwd=cache_dir.parent, env={"TELPHER_CAPACITY": "9MiB"}) as new:
        try:
            eventually(lambda: module._ensured[engine.socket].process == psutil.Process(new.pid))
            assert engine.pid == new.pid
        finally:
            new.kill()
    eventually(lambda: engine.pid != new.pid and engine.sizes() == (48, 9))
    assert status(engine.socket)["tiers"][1]["path"] == str(cache_dir)


def test_a_stopped_server_comes_back_only_for_an_engine_that_stays(start, monkeypatch):
    monkeypatch.setattr(module, "_STOPPED_SECONDS", 0.1)
    engine = start()
    pid = engine.pid
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: has_ended(pid) and answers(engine.socket))
    engine.close()


def test_an_engine_starts_after_a_cleaner(start):
    first = start()
    first.store()
    pid = first.pid
    for path in first.socket.parent.glob(f"{first.socket.stem}.*"):
        path.unlink()
    second = start()
    assert (second.pid, second.hits()) == (pid, True)


def test_a_restart_has_its_new_sizes_and_keeps_the_ram_tier(start):
    first = start(capacity="8MiB")
    first.store()
    first.close()
    second = start(ram="64MiB", capacity="16MiB")
    assert second.sizes() == (64, 16)
    assert second.hits()
    assert second.cache.stats().ram_hits == 4
    pid = second.pid
    assert start(ram=str(64 << 20), capacity="16MiB").pid == pid


def test_settings_that_an_engine_leaves_out_stay_while_others_run(start, monkeypatch):
    monkeypatch.setenv("TELPHER_TTL", "1h")
    first = start(capacity="8MiB")
    monkeypatch.delenv("TELPHER_TTL")
    second = start(ram="64MiB")
    eventually(lambda: first.sizes() == (64, 8))
    assert psutil.Process(second.pid).environ()["TELPHER_TTL"] == "1h"
    first.close(others=1)
    second.close()
    assert "TELPHER_TTL" not in psutil.Process(start(ram="64MiB").pid).environ()


def test_settings_stay_for_an_engine_that_has_yet_to_connect(start, cache_dir, monkeypatch):
    monkeypatch.setenv("TELPHER_TTL", "1h")
    ensure_server(read_settings({"dir": cache_dir, "ram": "32MiB"}, 1))
    monkeypatch.delenv("TELPHER_TTL")
    assert psutil.Process(start().pid).environ()["TELPHER_TTL"] == "1h"


def test_an_engine_does_not_go_without_its_quotas(start, monkeypatch):
    start()
    monkeypatch.setenv("TELPHER_QUOTA", "tenant=a,ttl=1h")
    with pytest.raises(telpher.UnavailableError):
        start(ram="1PiB")


def test_sizes_that_cannot_be_had_leave_the_running_server(start, caplog):
    start()
    assert start(ram="1PiB").sizes()[0] == 32
    assert "as it is, since one with a change of ram has failed" in caplog.text


def test_an_engine_does_not_go_without_its_key(start, monkeypatch, tmp_path):
    start()
    monkeypatch.setenv("TELPHER_KEY_FILE", str(tmp_path / "missing"))
    with pytest.raises(telpher.UnavailableError, match="missing"):
        start()


def test_a_directory_that_another_engine_has_or_had(start, cache_dir, tmp_path, caplog):
    first = start()
    first.store()
    folders = [cache_dir, tmp_path / "second"]
    second = start(folders)
    assert f"goes without the directory {cache_dir}, since the server at {first.socket} has it" in caplog.text
    assert (first.hits(), second.hits()) == (True, False)
    second.close()
    first.close()
    eventually(start(folders).hits)
    assert not first.socket.exists()


def test_a_directory_of_a_server_that_was_started_by_hand(start, server, monkeypatch, caplog):
    monkeypatch.setenv("TELPHER_QUOTA", "disk=4MiB;tenant=a,disk=4MiB,ram=8MiB")
    assert start(server.folder, capacity="8MiB").sizes() == (32, 0)
    assert str(server.socket) in caplog.text
    assert answers(server.socket)


def test_an_engine_starts_beside_a_server_that_is_stuck(start, cache_dir, caplog):
    pid = start().pid
    freeze(pid)
    try:
        ensure_server(read_settings({"dir": cache_dir}, 1))
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "does not answer" in caplog.text


def test_an_engine_does_not_leave_its_key_to_a_server_that_is_stuck(start, monkeypatch, tmp_path):
    pid = start().pid
    (key := tmp_path / "key").write_text("ab" * 32)
    monkeypatch.setenv("TELPHER_KEY_FILE", str(key))
    freeze(pid)
    try:
        with pytest.raises(telpher.UnavailableError, match="cannot be given this engine's key-file"):
            start()
    finally:
        os.kill(pid, signal.SIGCONT)


def test_run_takes_over_from_the_server_that_an_engine_left(start, cache_dir, tmp_path):
    folders = [cache_dir, tmp_path / "link", tmp_path / "kv" / "b"]
    (tmp_path / "real").mkdir()
    folders[1].symlink_to("real")
    engine = start(folders)
    engine.store()
    engine.close()
    script = tmp_path / "vllm"
    script.write_text(f"{telpher.command_path()} status --json --server {engine.socket}")
    flags = [f"--dir={folder}" for folder in folders]
    said = json.loads(run(telpher.command_path(), "run", "--ram=64MiB", *flags, "--", "sh", script, "serve").stdout)
    assert said["tiers"][0]["capacity_bytes"] == 64 << 20
    assert said["models"][0]["ram_bytes"] > 0
    assert not engine.socket.exists()
