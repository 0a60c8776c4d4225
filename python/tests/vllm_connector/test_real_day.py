"""An operator's day with a real vLLM, by the guide's commands, in one shell. A GiB there is a MiB here."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from servers import stats, status
from support import PATIENCE, ROOT, eventually, free_port

import telpher

from .real import random_prompt, save_model
from .served import FLAGS, Served
from .test_real_handover import save_tokenizer

GUIDE = (ROOT / "docs/guide/operating.md").read_text().partition("## A day with vLLM\n")[2].partition("\n## ")[0]
PROMPT, HIT, MIB = random_prompt(0), 512, 1 << 20


class Day:
    def __init__(self, home, words):
        self.socket, self._output = home / "telpher.sock", home / "output"
        self._words = words
        self.blocks = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
        path = [telpher.command_path().parent, Path(sys.executable).parent, os.environ["PATH"]]
        variables = {"HOME": str(home), "PATH": os.pathsep.join(map(str, path)), "VLLM_SERVER_DEV_MODE": "1"}
        self.shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, text=True, env=os.environ | variables)
        self._started = []

    def do(self, beginning):
        """Runs the guide's next block, and returns what it has printed. A job in the background prints to the log."""
        block = self.blocks.pop(0)
        assert block.splitlines()[-1].startswith(beginning)
        block = re.sub("|".join(map(re.escape, self._words)), lambda match: self._words[match[0]], block)
        if not block.endswith("&\n"):
            block = f"{{ {block} }} >~/output\n"
        (ended := self._output.with_name("status")).write_text("")
        print(block, "echo $? >~/status", file=self.shell.stdin, flush=True)
        eventually(ended.read_text)
        self._started += psutil.Process(self.shell.pid).children()
        assert ended.read_text() == "0\n"
        return self._output.read_text() if self._output.exists() else ""

    def poll(self):
        """Is for Served, and says whether `telpher run` has ended."""
        return None if self._started[0].is_running() else 1

    def tenant(self, name):
        rows = (row for row in status(self.socket)["tenants"] if row["tenant"] == telpher.tenant_of(name).hex())
        return next(rows, {"chunks": 0})

    def wait_for_server(self, condition):
        def is_there():
            with suppress(telpher.UnavailableError):
                return not (figures := stats(self.socket)).dirs_indexing and condition(figures)

        eventually(is_there)

    def end(self):
        processes = psutil.Process(self.shell.pid).children(recursive=True)
        for process in self._started:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGTERM)
        for process in psutil.wait_procs(processes, PATIENCE)[1]:
            process.kill()
        self.shell.communicate()


@pytest.fixture
def served():
    return Served(free_port())


@pytest.fixture
def day(tmp_path, served):
    # A chunk takes 4 MiB.
    save_tokenizer(model := save_model(tmp_path / "model", num_hidden_layers=4, head_dim=128))
    engine = [model, *FLAGS, "--host=127.0.0.1", f"--port={served.port}"]
    engine += ["--kv-transfer-config.kv_connector_extra_config.prefill_tokens_per_second", "1"]
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as home:
        day = Day(Path(home), {"GiB": "MiB", "/mnt/kv": shlex.quote(str(tmp_path / "kv")), "MODEL": shlex.join(engine)})
        yield day
        day.end()


def test_an_operators_day(day, served, tmp_path):
    def ask(salt, prompt=PROMPT):
        """Returns the answer, the tokens that Telpher has loaded, and why it missed. vLLM's own cache has nothing."""
        served.fetch("/reset_prefix_cache", {})
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body |= {"cache_salt": salt, "kv_transfer_params": {"telpher_explain": True}}
        response = json.loads(served.fetch("/v1/completions", body))
        report = response["kv_transfer_params"]["telpher_report"]
        assert response["usage"]["prompt_tokens_details"]["cached_tokens"] == report["loaded_tokens"]
        return response["choices"][0]["token_ids"], report["loaded_tokens"], report["miss"]

    def wait_for_engine():
        """A prompt of its own, since one that misses is stored again."""
        eventually(lambda: ask("probe")[1] == HIT)

    day.do("telpher run")
    served.wait_for(day)
    eventually(lambda: served.metric("vllm:telpher_connected") == 1)
    right, *first = ask("acme")
    hit = right, HIT, None
    assert first == [0, "never_stored"]
    assert ask("bystander") == (right, 0, "never_stored")
    eventually(lambda: day.tenant("acme")["chunks"] == day.tenant("bystander")["chunks"] == 2)
    assert ask("acme") == hit
    shown = day.do("telpher status")
    assert re.search(rf"tag:{telpher.tenant_of('acme').hex()} +2 .*\d% +8m\d+s", shown), shown
    assert "acme" not in shown

    assert re.search(r"chunks pinned +2\n", day.do("telpher pin"))
    for seed in range(1, 200):
        if served.metric("vllm:telpher_stored_bytes_total") < 400 * MIB:
            ask("flood", random_prompt(seed, 1000))
    eventually(lambda: stats(day.socket).unwritten_bytes == 0)
    assert served.metric("vllm:telpher_stored_bytes_total") >= 400 * MIB
    assert day.tenant("flood")["ram_bytes"] <= 32 * MIB
    eventually(lambda: day.tenant("flood")["disk_bytes"] <= 64 * MIB)
    assert ask("acme") == ask("bystander") == hit

    in_ram = day.tenant("acme")["ram_bytes"]
    day.do("telpher serve --replace")
    day.wait_for_server(lambda figures: figures.ram_capacity_bytes == 128 * MIB)
    wait_for_engine()
    assert day.tenant("acme")["ram_bytes"] == in_ram > 0
    assert ask("acme") == hit

    day.do("kill -9")
    day.wait_for_server(lambda figures: figures.ram_bytes == 0)
    wait_for_engine()
    assert day.tenant("acme")["pins"] == 2
    assert ask("acme") == hit

    files = list((tmp_path / "kv").rglob(f"*{telpher.tenant_of('acme').hex()}*.kv"))
    assert re.search(r"chunks forgotten +2\n", day.do("telpher forget"))
    assert [path.exists() for path in files] == [False, False]
    assert [ask("acme"), ask("bystander")] == [(right, 0, "forgotten"), hit]
    eventually(lambda: re.search(r'telpher_misses_total{.*reason="forgotten"} 1\.0', served.fetch("/metrics")))
    assert not day.blocks
