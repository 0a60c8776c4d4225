"""A prompt's cache from the arena, beside recomputing it, with a model of Llama 3.1 8B's shape."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from rig import Row, seconds
from transformers import AutoModel, LlamaConfig

import telpher

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "transformers"))
from prompt_cache import PromptCache, states_of

FULL = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
QUICK = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}


def config_of(sizes: dict[str, int]) -> LlamaConfig:
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=131072, **heads, **sizes)


def randomize(model: torch.nn.Module) -> None:
    """An engine's dummy weights are so small that the answer would not depend on the prompt."""
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data.normal_(0, 0.02) if weights.dim() > 1 else weights.data.fill_(1)


@torch.no_grad()
def resume(device: torch.device, quick: bool, rounds: int) -> Iterator[Row]:
    length = 512 if quick else 16384
    config = config_of(QUICK if quick else FULL)
    with device:
        # Without the output layer, which a cache does not need. The weights are random.
        model = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    with telpher.Cache(ram_bytes=64 << 20 if quick else 4 << 30) as cache:
        prompts = PromptCache(cache, model, weights="random", max_tokens=length)
        prompts.worker.wait_ready()
        times = [one_round(model, prompts, length) for _ in range(1 + rounds)][1:]
    restored, recomputed = (median(column) * 1e3 for column in zip(*times, strict=True))
    yield Row(f"cache of {length} tokens, from the arena", restored, "ms", "recomputing it", recomputed)


def one_round(model: torch.nn.Module, prompts: PromptCache, length: int) -> tuple[float, float]:
    ids = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    tokens, pasts = ids[0].tolist(), []
    recomputed = seconds(model.device, lambda: pasts.append(model(ids, use_cache=True).past_key_values))
    prompts.save(tokens, pasts[0])
    for state in prompts.states:
        state.zero_()
    restored = seconds(model.device, lambda: pasts.append(prompts.restore(tokens)))
    for computed, loaded in zip(states_of(pasts[0]), states_of(pasts[1]), strict=True):
        if not torch.equal(computed.view(torch.int16), loaded.view(torch.int16)):
            raise SystemExit("the restored cache differs from the computed one")
    return restored, recomputed
