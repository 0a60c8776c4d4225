"""A real `vllm serve` on the loopback interface."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import served as any_engine
from support import ROOT, free_port

from .engine import PATIENT, telpher_config

FLAGS = (
    *("--dtype=float32", "--enforce-eager", "--kv-cache-memory-bytes=200000000", "--max-model-len=1024"),
    *("--max-num-seqs=4", "--enable-prompt-tokens-details", "--served-model-name=model", "--shutdown-timeout=60"),
)


class Served(any_engine.Served):
    def complete(self, prompt, headers=None, **fields):
        """Returns the greedy answer's tokens and their log-probabilities, and how many tokens were not computed."""
        body = {"model": "model", "prompt": prompt, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True} | fields
        response = json.loads(self.fetch("/v1/completions", body, headers))
        [choice], details = response["choices"], response["usage"].get("prompt_tokens_details") or {}
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], details.get("cached_tokens", 0)


@contextmanager
def serve(model, settings, *flags):
    port = free_port()
    transfer = json.dumps(telpher_config(settings, PATIENT) | {"kv_load_failure_policy": "recompute"})
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *FLAGS, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", f"--kv-transfer-config={transfer}"]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": f"{ROOT / 'python/tests'}:{ROOT / 'python'}"}
    process = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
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
