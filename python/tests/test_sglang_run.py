"""`telpher run` is the whole set-up of a real SGLang."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from urllib.error import HTTPError

from conftest import _need
from servers import answers, chunk_files
from support import eventually, free_port

import telpher


def test_a_hit_and_a_stop(tmp_path, server):
    _need("sglang")
    from served import Served

    server.stop()
    served = Served(port := free_port())
    command = [telpher.command_path(), "run", "--socket", server.socket, "--ram=256MiB", "--dir", tmp_path / "kv", "--"]
    command += [sys.executable, "-m", "sglang.launch_server", "--model-path=HuggingFaceTB/SmolLM2-135M-Instruct"]
    command += ["--device=cpu", "--attention-backend=torch_native", "--max-total-tokens=2048", "--skip-server-warmup"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--unified-cache-external-linker-config"]
    command += [json.dumps({"linker_extra_config": {"prefill_tokens_per_second": 1}})]
    # SGLang must neither probe an outside address to learn its own, nor listen on one.
    environment = os.environ | {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (tmp_path / "store").as_uri()}
    environment |= {"SGLANG_USE_CPU_ENGINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def flush():
        """SGLang refuses it until it has gone idle."""
        with suppress(HTTPError):
            return served.fetch("/flush_cache", {})

    def ask():
        body = {"input_ids": list(range(1000, 1260)), "sampling_params": {"temperature": 0, "max_new_tokens": 1}}
        answer = json.loads(served.fetch("/generate", body))
        return answer["output_ids"], answer["meta_info"]["cached_tokens"]

    with subprocess.Popen(command, env=environment) as process:
        try:
            served.wait_for(process)
            first = ask()
            eventually(lambda: chunk_files(tmp_path / "kv"))
            eventually(flush)
            assert (first[1], ask()) == (0, (first[0], 256))
        finally:
            process.terminate()
    assert not answers(server.socket)
