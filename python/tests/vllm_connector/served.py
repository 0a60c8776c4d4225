"""A real `vllm serve` on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from .engine import telpher_config

START_SECONDS = 900
FLAGS = (
    *("--dtype=float32", "--enforce-eager", "--kv-cache-memory-bytes=200000000", "--max-model-len=1024"),
    *("--max-num-seqs=4", "--enable-prompt-tokens-details", "--served-model-name=model", "--shutdown-timeout=60"),
)


class Served:
    def __init__(self, port):
        self.port = port
        self._address = f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def fetch(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._address + path, data, {"Content-Type": "application/json"} | (headers or {})
        )
        with self._open(request, timeout=300) as response:
            return response.read().decode()

    def complete(self, prompt, headers=None, **fields):
        """Returns the greedy answer's tokens and their log-probabilities, and how many tokens were not computed."""
        body = {"model": "model", "prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True} | fields
        response = json.loads(self.fetch("/v1/completions", body, headers))
        [choice], details = response["choices"], response["usage"].get("prompt_tokens_details") or {}
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens", 0)

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics"))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def wait_for(self, process, path="/health"):
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.fetch(path)
            time.sleep(0.5)
        raise AssertionError("vLLM did not start: see its output")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serve(model, settings, *flags):
    port = free_port()
    transfer = json.dumps(telpher_config(settings) | {"kv_load_failure_policy": "recompute"})
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *FLAGS, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", f"--kv-transfer-config={transfer}"]
    process = subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"}, start_new_session=True)
    try:
        served = Served(port)
        served.wait_for(process)
        yield served
        process.terminate()
        process.wait(120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
