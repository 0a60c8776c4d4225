"""Starts vLLM's in-process engine several times on one server, and changes between starts what the KV depends on."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import DistributionBasedRouting

from telpher.vllm import _jobs

from .engine import telpher_config

SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
WHISPER = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 32 << 20, "enforce_eager": True}
CHUNK = 256


def save_model(folder, seed, kind, **fields):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _serve(folder, socket, prompts, variables, arguments):
    os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    _jobs._LATE_SECONDS = 60
    connector = telpher_config({"server": socket, "prefill_tokens_per_second": 1})
    transfer = KVTransferConfig(**connector, kv_load_failure_policy="recompute")
    llm = LLM(str(folder), dtype="bfloat16", max_num_seqs=2, kv_transfer_config=transfer, **ENGINE | arguments)
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, detokenize=False)
    answers = []
    for seed, salt in prompts:
        tokens = [3 + (seed * 131 + place * place) % 400 for place in range(CHUNK + 3)]
        request = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
        [result] = llm.generate(request, params, use_tqdm=False)
        answers.append((result.num_cached_tokens, list(result.outputs[0].token_ids)))
        while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
            llm.llm_engine.step()
    return answers


def serve(folder, socket, *prompts, variables=(), **arguments):
    """Takes each prompt as a seed and a cache salt. Returns the tokens that were not computed, and the answer."""
    # A fork saves importing vLLM again.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_serve, folder, socket, prompts, variables, arguments).result()


def simulated_routing(folder, socket):
    save_model(folder, 0, "mixtral", num_local_experts=4, num_experts_per_tok=1)
    # The simulator numbers experts in 64 bits, which the CPU's kernel refuses.
    sample = DistributionBasedRouting._sample_expert_ids
    DistributionBasedRouting._sample_expert_ids = lambda *arguments: sample(*arguments).int()
    simulate = {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}
    [(_, random)] = serve(folder, socket, (1, None), variables=simulate)
    got, fresh = serve(folder, socket, (1, None), (1, "fresh"))
    assert random != fresh[1], "the simulation has to change the answer"
    assert got == fresh, f"{got} is not {fresh}"


def second_repository(folder, socket):
    """Ultravox keeps only a projector, and names the language model."""
    text = folder.with_name("text")
    folder.mkdir()
    config = {"architectures": ["UltravoxModel"], "model_type": "ultravox", "text_model_id": str(text)}
    (folder / "config.json").write_text(json.dumps(config | {"audio_config": WHISPER, "vocab_size": 512}))
    save_file({"multi_modal_projector.ln_pre.weight": torch.ones(512)}, folder / "model.safetensors")
    save_model(text, 0, "llama")
    [first] = serve(folder, socket, (1, None), language_model_only=True)
    assert serve(folder, socket, (1, None), language_model_only=True)[0][0] == CHUNK
    save_model(text, 1, "llama")
    got, fresh = serve(folder, socket, (1, None), (1, "fresh"), language_model_only=True)
    assert first != fresh, "the new weights have to change the answer"
    assert got == fresh, f"{got} is not {fresh}"


def subfolder(folder, socket):
    """Kimi-Audio keeps its audio tower in one. No audio is sent, so only the hits are judged."""
    save_model(folder, 0, "qwen2")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["MoonshotKimiaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    transformers.WhisperConfig(**WHISPER).save_pretrained(tower := folder / "whisper-large-v3")
    hits = []
    for value in 1.0, 1.0, 2.0:
        save_file({"model.encoder.layer_norm.weight": torch.full((64,), value)}, tower / "model.safetensors")
        hits += [hit for hit, _ in serve(folder, socket, (1, None), language_model_only=True)]
    assert hits == [0, CHUNK, 0], hits


if __name__ == "__main__":
    case, folder, socket = sys.argv[1:]
    globals()[case](Path(folder), socket)
