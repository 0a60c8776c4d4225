"""The engine with which the first release's connector wrote api/stored/vllm-1, in vLLM 0.35.

Its files come out the same on any machine. That release's identity has their paths, so those are relative.
"""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

PROMPT = [4 + token * 7 % 60 for token in range(70)]
ADAPTER = LoRARequest("sql", 1, "adapter")
SETTINGS = {"chunk_tokens": 32, "prefill_tokens_per_second": 1}
# In float32, every x86 processor orders a page alike.
ENGINE = {"block_size": 32, "dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
ENGINE |= {"max_model_len": 256, "kv_cache_memory_bytes": 16 << 20, "max_num_seqs": 2, "enable_lora": True}

_CONFIG = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "vocab_size": 64, "hidden_size": 64}
_CONFIG |= {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_CONFIG |= {"sliding_window": None, "tie_word_embeddings": True}
_LAYER = {f"self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"}
_LAYER |= {f"mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
_LAYER |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}


def save_files(folder):
    shapes = {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in _LAYER.items()}
    _save(folder / "model", "", _CONFIG, "model", shapes | {"embed_tokens": (64, 64), "norm": (64,)})
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    shapes = {"lora_A": (8, 64), "lora_B": (32, 8)}
    _save(folder / "adapter", "adapter_", config, "base_model.model.model.layers.0.self_attn.v_proj", shapes)


def _save(folder: Path, kind, config, prefix, shapes):
    tensors = {}
    for name, shape in shapes.items():
        data = bytearray(random.Random(name).randbytes(torch.Size(shape).numel()))
        tensors[f"{prefix}.{name}.weight"] = torch.frombuffer(data, dtype=torch.int8).view(shape) / 256 + (
            len(shape) == 1
        )
    folder.mkdir()
    (folder / f"{kind}config.json").write_text(json.dumps(config))
    save_file(tensors, folder / f"{kind}model.safetensors")
