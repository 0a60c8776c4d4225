"""`telpher run` is the whole set-up of a real vLLM."""

import os
import subprocess
import sys

from servers import answers, chunk_files
from support import eventually, free_port

import telpher

from .served import FLAGS, Served
from .test_real_engine import PROMPT, SMOL, assert_same


def test_a_hit_from_an_encrypted_cache_and_a_clean_stop(tmp_path, server):
    server.stop()
    (keys := tmp_path / "keys").write_text("a1" * 32)
    served, folder = Served(free_port()), tmp_path / "kv cache"
    command = [telpher.command_path(), "run", "--socket", server.socket, "--dir", folder, "--key-file", keys, "--"]
    command += [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", SMOL, *FLAGS]
    command += ["--host=127.0.0.1", f"--port={served.port}"]
    command += ["--kv-transfer-config.kv_connector_extra_config.prefill_tokens_per_second", "1"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "TELPHER_RAM": "256MiB"}
    with subprocess.Popen(command, env=environment) as process:
        try:
            served.wait_for(process)
            first = served.complete(PROMPT)
            eventually(lambda: len(chunk_files(folder)) == 4)
            served.fetch("/reset_prefix_cache", {})
            assert_same(served.complete(PROMPT), first, loaded=896)
            assert served.metric("vllm:telpher_loaded_tokens_total") == 896
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not answers(server.socket)
    subprocess.run([telpher.command_path(), "store", "verify", folder, "--key-file", keys], check=True)
