"""Runs a small random model in vLLM's in-process engine, and compares loaded prompts with vLLM's own prefix cache.

Both kinds of hit leave the same tokens to compute, so the answers have to agree to the last bit.
"""

import json
import math
import os
import sys

import torch
from vllm import LLM, SamplingParams

from telpher.vllm import _jobs

from .engine import transfer_config
from .real import answer_of, save_model
from .servers import stats

RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_value_heads": 2}
RECURRENT |= {"linear_num_key_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
MODELS = {
    "full": ("llama", {"head_dim": 128}),
    "sliding window": ("gemma2", {"head_dim": 32, "sliding_window": 100, "initializer_range": 0.04}),
    "recurrent": ("qwen3_5_text", RECURRENT),
    "latent": ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 2, "num_experts_per_tok": 1}),
}
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 2048, "kv_cache_memory_bytes": 128 << 20}
PROMPTS = 8


def start(kind, folder, socket, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # A step that compiles a kernel must not cost a store.
    _jobs._LATE_SECONDS = 60
    name, fields = MODELS[kind]
    save_model(folder, kind=name, **fields)
    transfer = transfer_config({"server": socket, "prefill_tokens_per_second": 1})
    return LLM(folder, max_num_seqs=PROMPTS, kv_transfer_config=transfer, **ENGINE | arguments)


def random_prompts(prefix):
    return [[*torch.randint(3, 512, (prefix,)).tolist(), 5, 6, 7] for _ in range(PROMPTS)]


def together(llm, prompts, length=8):
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    return [answer_of(result) for result in results]


def one_by_one(llm, prompts, length=8):
    return [answer for tokens in prompts for answer in together(llm, [tokens], length)]


def wipe(worker):
    for pages in worker.model_runner.kv_caches:
        pages.zero_()


def forget(llm):
    assert llm.reset_prefix_cache()
    # Otherwise the right bytes might still lie in the blocks that a load should have filled.
    llm.collective_rpc(wipe)


def check(llm, socket):
    block = llm.llm_engine.vllm_config.cache_config.block_size
    prefix = 2 * block * math.ceil(256 / block)
    prompts, loaded_bytes = random_prompts(prefix), stats(socket).loaded_bytes
    assert [cached for *_, cached in together(llm, prompts)] == [0] * PROMPTS
    own = one_by_one(llm, prompts)
    assert [cached for *_, cached in own] == [prefix] * PROMPTS
    assert stats(socket).loaded_bytes == loaded_bytes, "the expected answers must owe nothing to Telpher"
    assert len({tuple(logprobs) for _, logprobs, _ in own}) == PROMPTS, "the answer has to depend on the prefix"

    forget(llm)
    assert (loaded := one_by_one(llm, prompts)) == own, f"{loaded}\n{own}"

    # A batch rounds differently, so what it loaded is judged by the hits that follow.
    forget(llm)
    assert [cached for *_, cached in together(llm, prompts)] == [prefix] * PROMPTS
    assert (loaded := one_by_one(llm, prompts)) == own, f"{loaded}\n{own}"


def main(kind, folder, socket, arguments):
    llm = start(kind, folder, socket, json.loads(arguments))
    check(llm, socket)
    if llm.model_config.enable_sleep_mode:
        llm.sleep()
        llm.wake_up()
        check(llm, socket)


if __name__ == "__main__":
    main(*sys.argv[1:])
