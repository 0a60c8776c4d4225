"""Installs a copy of the checkout as users do, and uses it after the copy has gone."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import ROOT, run

pytestmark = pytest.mark.install

BUILD_SECONDS = 900
USE = """
import telpher
with telpher.Cache(ram_bytes=1 << 24) as cache:
    print(cache.stats().ram_capacity_bytes, telpher.command_path())
"""


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "a checkout"
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0")[:-1]:
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name, follow_symlinks=False)
    return copy


def directory(checkout):
    return checkout


def wheel(checkout):
    # The script makes the wheel from a source archive, so that is tested too.
    machine = os.uname().machine
    environment = os.environ | {"TELPHER_WHEEL_MACHINES": machine}
    run(checkout / "scripts/build-wheels", "v7.1.0-rc.1", env=environment, timeout=BUILD_SECONDS)
    (built,) = checkout.glob(f"dist/telpher-7.1.0rc1-py3-none-*manylinux_2_17_{machine}*.whl")
    return built


def git_url(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]:
        run(*git, *command)
    return "git+" + checkout.as_uri()


@pytest.mark.parametrize("source", [directory, wheel, git_url])
def test_install(checkout, tmp_path, source):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", source(checkout), timeout=BUILD_SECONDS
    )
    shutil.rmtree(checkout)

    bare = {"cwd": "/", "env": {"PATH": str(venv / "bin")}}
    ram_bytes, command = run("python", "-c", USE, **bare).stdout.strip().split(" ", 1)
    assert int(ram_bytes) == 1 << 24
    assert Path(command).is_relative_to(venv.resolve())
    assert (Path(command).parents[1] / "py.typed").exists()
    assert Path(command).with_name("telpher.h").exists()
    assert "github.com/alecthomas/kong: COPYING" in Path(command).with_name("LICENSES.txt").read_text()
    version = run("python", "-c", "import importlib.metadata as m; print(m.version('telpher'))", **bare).stdout
    assert run("telpher", "--version", **bare).stdout == f"telpher {version}"
    devices = json.loads(run("telpher", "devices", "--json", **bare).stdout)["devices"]
    assert "host" in [device["driver"] for device in devices]
    assert subprocess.run(["telpher", "--no-such-flag"], capture_output=True, **bare).returncode == 2


def test_a_source_archive_has_no_key_of_the_checkout(checkout, tmp_path):
    (checkout / "keys").write_text("a1" * 32)
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=checkout)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert "go.mod" in names
    assert "keys" not in names


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"PATH": "/nonexistent"}, "needs Go"),
        ({"CC": "no-such-cc"}, "needs a C compiler, and there is no `no-such-cc`"),
    ],
)
def test_a_missing_tool_is_named(tmp_path, environment, message):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
