"""Runs a small random model in vLLM's in-process engine: a prompt, one that ends alike, and the first again."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

from .engine import telpher_config

SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_value_heads": 2}
RECURRENT |= {"linear_num_key_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {
    "sliding window": ("gemma2", "float32", {"head_dim": 32, "sliding_window": 100, "initializer_range": 0.04}),
    "recurrent": ("qwen3_5_text", "bfloat16", RECURRENT),
    "latent": ("deepseek_v2", "float32", {"q_lora_rank": None, "first_k_dense_replace": 2, "num_experts_per_tok": 1}),
}


def answer(llm, tokens, length):
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
    [result] = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    [output] = result.outputs
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    return list(output.token_ids), logprobs, result.num_cached_tokens


def main(kind, folder, socket):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.manual_seed(0)
    name, dtype, fields = MODELS[kind]
    config = transformers.AutoConfig.for_model(name, **SMALL | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    llm = LLM(
        folder,
        dtype=dtype,
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=2,
        kv_cache_memory_bytes=64 << 20,
        kv_transfer_config=KVTransferConfig(
            **telpher_config({"server": socket, "prefill_tokens_per_second": 1}), kv_load_failure_policy="recompute"
        ),
    )
    first, other = ([*torch.randint(3, 512, (256,)).tolist(), 5, 6, 7] for _ in range(2))
    # vLLM's kernel for decoding latent attention on this CPU disagrees with its own prefill, also without a connector.
    length = 1 if kind == "latent" else 8
    answers = []
    for tokens in first, other, first:
        answers.append(answer(llm, tokens, length))
        while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
            llm.llm_engine.step()
        assert llm.reset_prefix_cache()
        llm.collective_rpc(wipe)
    Path(folder).with_name("answers.json").write_text(json.dumps(answers))


def wipe(worker):
    """Otherwise the right bytes might still lie in the blocks that a load should have filled."""
    for pages in worker.model_runner.kv_caches:
        pages.zero_()


if __name__ == "__main__":
    main(*sys.argv[1:])
