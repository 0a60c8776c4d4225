"""Runs a small random model in vLLM's in-process engine, and compares loaded prompts with vLLM's own prefix cache.

Both kinds of hit leave the same tokens to compute, so the answers have to agree to the last bit.
"""

import json
import math
import os
import sys
from contextlib import contextmanager

import torch
from servers import stats
from support import eventually
from vllm import LLM, SamplingParams
from vllm.config import CUDAGraphMode

from telpher.connector.ways import Timetable, Way

from .engine import PATIENT, transfer_config
from .late import make_late, make_punctual
from .real import answer_of, save_model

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
    name, fields = MODELS[kind]
    save_model(folder, kind=name, **fields)
    transfer = transfer_config({"server": socket, "prefill_tokens_per_second": 1}, module=PATIENT)
    return LLM(folder, max_num_seqs=PROMPTS, kv_transfer_config=transfer, disable_log_stats=False, **ENGINE | arguments)


def random_prompts(prefix):
    return [[*torch.randint(3, 512, (prefix,)).tolist(), 5, 6, 7] for _ in range(PROMPTS)]


def together(llm, prompts, length=8, **limits):
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=0, detokenize=False)
    params.extra_args = {"kv_transfer_params": limits} if limits else None
    results = llm.generate([{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False)
    return [answer_of(result) for result in results]


def one_by_one(llm, prompts, length=8, **limits):
    return [answer for tokens in prompts for answer in together(llm, [tokens], length, **limits)]


def wipe(worker):
    for pages in worker.model_runner.kv_caches:
        pages.zero_()


def forget(llm):
    assert llm.reset_prefix_cache()
    # Otherwise the right bytes might still lie in the blocks that a load should have filled.
    llm.collective_rpc(wipe)


def metric(llm, name):
    return sum(found.value for found in llm.get_metrics() if found.name == f"vllm:telpher_{name}")


@contextmanager
def counting(llm, **wanted):
    before = {name: metric(llm, name) for name in wanted}
    yield
    assert {name: metric(llm, name) - before[name] for name in wanted} == wanted


def check(llm, socket, overlaps):
    block = llm.llm_engine.vllm_config.cache_config.block_size
    prefix = 2 * block * math.ceil(256 / block)
    prompts, loaded_bytes = random_prompts(prefix), stats(socket).loaded_bytes
    assert [cached for *_, cached in together(llm, prompts)] == [0] * PROMPTS
    own = one_by_one(llm, prompts)
    assert [cached for *_, cached in own] == [prefix] * PROMPTS
    assert stats(socket).loaded_bytes == loaded_bytes, "the expected answers must owe nothing to Telpher"
    assert len({tuple(logprobs) for _, logprobs, _ in own}) == PROMPTS, "the answer has to depend on the prefix"

    if llm.model_config.dtype != torch.float32:
        eventually(lambda: (now := stats(socket)).ram_bytes < now.ram_plain_bytes)

    # A step of one token may be a graph for decoding, which calls no hook.
    short = prompts[0][: prefix + 1]
    own_short = one_by_one(llm, [short])

    for Timetable.forced in [*Way, None] if overlaps else [None]:
        forget(llm)
        assert (loaded := one_by_one(llm, prompts)) == own, f"{Timetable.forced}\n{loaded}\n{own}"
        # A batch rounds differently, so what it loaded is judged by the hits that follow.
        forget(llm)
        assert [cached for *_, cached in together(llm, prompts)] == [prefix] * PROMPTS
        assert (loaded := one_by_one(llm, prompts)) == own, f"{Timetable.forced}\n{loaded}\n{own}"

    for Timetable.forced in Way:
        within, joining = (int(overlaps and Timetable.forced is way) for way in (Way.WITHIN, Way.JOINING))
        for tokens, wanted in (short, own_short), (prompts[0], own[:1]):
            forget(llm)
            llm.collective_rpc(make_late)
            with counting(llm, loads=1, loads_within_step=within, loads_joining_step=joining):
                assert one_by_one(llm, [tokens]) == wanted, Timetable.forced
            [waits] = llm.collective_rpc(make_punctual)
        if within or joining:
            config = llm.llm_engine.vllm_config
            prompts_step = [2] if config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL else [0, 1, 2, 2]
            # It is one graph, and is launched before the load is known to have ended.
            next_step = [2] if config.scheduler_config.async_scheduling else []
            assert waits == prompts_step + next_step, waits
            check_a_failure(llm, prompts[0])
    Timetable.forced = None


def check_a_failure(llm, tokens):
    """The first answer has to be a miss's, and the second shows what that left in vLLM's cache."""
    forget(llm)
    wanted = one_by_one(llm, [tokens] * 2, max_load_tokens=0)
    forget(llm)
    llm.collective_rpc(make_late, args=(True,))
    with counting(llm, loads=0, failed_loads=1):
        assert one_by_one(llm, [tokens] * 2) == wanted, Timetable.forced
    llm.collective_rpc(make_punctual)


def main(kind, folder, socket, arguments):
    llm = start(kind, folder, socket, json.loads(arguments))
    check(llm, socket, overlaps=kind != "recurrent")
    if llm.model_config.enable_sleep_mode:
        llm.sleep()
        llm.wake_up()
        check(llm, socket, overlaps=kind != "recurrent")


if __name__ == "__main__":
    main(*sys.argv[1:])
