"""The manual's links lead somewhere, and its commands work."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import manual
import pytest
from support import ROOT, run

import telpher

RUNNABLE = [page for page in manual.PAGES if any(block.language == "console" for block in manual.blocks(page))]
# A reader would wait for a server's first lines before typing on.
PRELUDE = """set -eo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
await_server() { until grep -qs msg=serving "$1"; do kill -0 $! || { cat "$1" >&2; exit 1; }; sleep 0.02; done; }
"""


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", manual.PAGES, ids=name_of)
def test_links(page):
    broken = []
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in manual.anchors(target))):
            broken.append(link)
    assert not broken


def test_every_page_is_in_the_readme():
    linked = {ROOT / link.partition("#")[0] for link in manual.links(ROOT / "README.md")}
    assert set(manual.PAGES) - linked == {ROOT / "README.md"}


def test_pages_that_the_code_names():
    names = run("git", "grep", "-ohE", r"docs/[a-z/-]+\.md", cwd=ROOT).stdout.split()
    assert {name for name in names if not (ROOT / name).exists()} == set()


def script_of(page, records):
    """Returns a script of the page's commands, and the files that have to end up with an exact output."""
    lines, expected = [PRELUDE], {}
    for number, block in enumerate(manual.blocks(page)):
        if block.note.startswith("file: "):
            lines.append(f"printf %s {shlex.quote(block.text)} >{block.note.removeprefix('file: ')}")
        elif block.language == "console":
            commands, output = manual.session(block.text)
            printed = records / f"{number}.out"
            for step, command in enumerate(commands):
                lines.append(f"echo {shlex.quote('$ ' + command)} >&2")
                if command.endswith(" &"):
                    log = records / f"{number}-{step}.log"
                    lines.append(f"{command[:-1]} >{log} 2>&1 &\nawait_server {log}")
                else:
                    lines.append(f"{{ {command}\n}} >>{printed}")
            if block.note == "exact":
                expected[printed] = output
    return "\n".join(lines), expected


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_commands(page, need):
    if re.search(r"^import torch", page.read_text(), re.MULTILINE):
        need("torch")
    folders = [Path(telpher.command_path()).parent, Path(sys.executable).parent, os.environ["PATH"]]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TELPHER_")}
    environment |= {"PATH": os.pathsep.join(map(str, folders)), "CHECKOUT": str(ROOT)}
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as records:
        script, expected = script_of(page, Path(records))
        start = ROOT if page.parent == ROOT else folder
        done = subprocess.run(["timeout", "600", "bash", "-c", script], cwd=start, env=environment, check=False)
        assert done.returncode == 0
        assert {path: path.read_text() for path in expected} == expected
