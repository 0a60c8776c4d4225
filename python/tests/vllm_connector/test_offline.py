"""Each kind of model gives the same answer from Telpher, however it loads, as from vLLM's own prefix cache."""

import json
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from servers import stats
from support import run
from vllm.platforms import current_platform
from vllm.v1.worker.extensible_kv_cache import KV_CACHE_NON_TORCH_RESERVE_BYTES

from .offline import wipe
from .real import random_prompt, save_model

GRAPHS_ALONE = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
# No step of such an engine calls a hook.
ONE_GRAPH = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
# Not latent attention: on a CPU it has no prefix cache, and its answers depend on the batch even without a connector.
ON_A_CPU = {"full": "bfloat16", "sliding window": "float32", "recurrent": "bfloat16"}
ON_A_GPU = {
    "defaults": ("full", {}),
    "triton": ("full", ONE_GRAPH | {"attention_backend": "TRITON_ATTN"}),
    "fp8": ("full", GRAPHS_ALONE | {"kv_cache_dtype": "fp8"}),
    "sleep": ("full", GRAPHS_ALONE | {"enable_sleep_mode": True}),
    "small steps": ("full", GRAPHS_ALONE | {"max_num_batched_tokens": 192}),
    "sliding window": ("sliding window", GRAPHS_ALONE),
    "recurrent": ("recurrent", GRAPHS_ALONE),
    "latent": ("latent", GRAPHS_ALONE),
}


def run_module(name, *arguments):
    *words, engine = arguments
    command = sys.executable, "-m", f"{__package__}.{name}", *words, json.dumps(engine)
    run(*command, cwd=Path(__file__).parents[1], timeout=900)


@pytest.fixture
def on_gpu(need):
    """The arguments that every engine on a GPU has."""
    need("cuda")
    assert current_platform.is_cuda(), "this vLLM is one for CPUs"
    return {"dtype": "bfloat16", "gpu_memory_utilization": 0.05}


@pytest.mark.skipif(not current_platform.is_cpu(), reason="vLLM has chosen a GPU")
@pytest.mark.parametrize("kind", ON_A_CPU)
def test_on_a_cpu(server, tmp_path, kind):
    run_module("offline", kind, tmp_path / "model", server.socket, {"dtype": ON_A_CPU[kind], "enforce_eager": True})


@pytest.mark.parametrize("case", ON_A_GPU)
def test_on_a_gpu(on_gpu, server, tmp_path, case):
    kind, arguments = ON_A_GPU[case]
    run_module("offline", kind, tmp_path / "model", server.socket, arguments | on_gpu)


def test_preemption_and_damage_on_a_gpu(on_gpu):
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory() as folder:
        run_module("crowd", folder, Path(folder, "telpher.sock"), GRAPHS_ALONE | on_gpu)


def spare_memory(worker):
    """Returns what stays free once the RAM tier is page-locked, even if PyTorch takes all that vLLM allows it."""
    worker.telpher_sides[0]._worker.wait_ready()
    allowed = worker.model_runner.extensible_kv_cache.torch_memory_limit
    return torch.cuda.mem_get_info()[0] - (allowed - torch.cuda.memory_reserved())


def test_vllms_defaults_on_a_gpu(on_gpu, start_real, server, tmp_path):
    """The engine takes the whole GPU for its extensible cache, beside a RAM tier of half the host's free memory."""
    server.stop()
    server.start(f"--ram={psutil.virtual_memory().available // 2 >> 30}GiB")
    model = save_model(tmp_path / "model", head_dim=128, num_key_value_heads=4, num_hidden_layers=16, dtype="bfloat16")
    engine = start_real(model, in_process=False, base={"skip_tokenizer_init": True})
    engine.call("collective_rpc", spare_memory)
    prompts = [random_prompt(seed, 1027) for seed in range(8)]
    assert [engine.ask(tokens).cached for tokens in prompts] == [0] * 8
    own = [engine.ask(tokens) for tokens in prompts]
    [spare] = engine.call("collective_rpc", spare_memory)
    print(f"{spare >> 20} MiB are spare")
    assert stats(server.socket).loaded_bytes == 0
    assert engine.call("reset_prefix_cache")
    engine.call("collective_rpc", wipe)
    assert [engine.ask(tokens) for tokens in prompts] == own
    assert spare >= KV_CACHE_NON_TORCH_RESERVE_BYTES, "Telpher has taken what vLLM keeps for its own libraries"
