"""The guide's way: SGLang's own launcher, a trained model, and a server that the linker starts."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from served import Served
from servers import stop_started
from support import ROOT, eventually, free_port

from .engine import ON_GPU, linker_arguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (ROOT / "LICENSE").read_text()[:2200]


@contextmanager
def serve(settings, store):
    port, config = free_port(), linker_arguments(settings)["unified_cache_external_linker_config"]
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", MODEL, "--enable-metrics"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-total-tokens", "2048", "--sleep-on-idle"]
    command += ["--enable-unified-cache-external-linker", "--unified-cache-external-linker-backend", "dynamic"]
    command += ["--unified-cache-external-linker-config", json.dumps(config), "--skip-server-warmup"]
    command += [] if ON_GPU else ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"]
    variables = os.environ | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store.as_uri()}
    process = subprocess.Popen(command, env=variables, start_new_session=True)
    try:
        served = Served(port)
        served.wait_for(process)
        yield served
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def generate(served, **fields):
    body = {"sampling_params": {"temperature": 0, "max_new_tokens": 12}, "return_logprob": True} | fields
    details = json.loads(served.fetch("/generate", body))["meta_info"]
    return details["output_token_logprobs"], details["cached_tokens"]


@pytest.mark.download
def test_a_hit_after_a_restart_gives_the_answer_of_the_radix_cache(cache_dir, tmp_path):
    settings = {"dir": str(cache_dir), "ram": "256MiB", "prefill_tokens_per_second": 1}
    with serve(settings, tmp_path / "first") as served:
        tokens = json.loads(served.fetch("/tokenize", {"prompt": TEXT}))["tokens"][:258]
        assert generate(served, input_ids=[*tokens[:256], tokens[256] + 1])[1] == 0
        eventually(lambda: served.metric("sglang:telpher_stored_bytes_total"))
        from_tree = generate(served, input_ids=tokens)
        assert from_tree[1] == 256
        assert served.metric("sglang:telpher_loads_total") == 0
        assert served.metric("sglang:telpher_connected") == 1
        assert 'reason="never_stored"' in served.fetch("/metrics")
        assert served.metric("sglang:telpher_misses_total") >= 1
    stop_started(cache_dir)
    with serve(settings, tmp_path / "second") as served:
        assert generate(served, input_ids=tokens) == from_tree
        assert served.metric("sglang:telpher_loaded_tokens_total") == 256
