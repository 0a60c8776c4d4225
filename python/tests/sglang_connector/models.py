"""Small random models, whose answers change with any wrong key or value."""

import json

import torch
import transformers
from safetensors.torch import save_file

_SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_KINDS = {
    "llama": {"model_type": "llama"},
    "window": {"model_type": "gemma2", "sliding_window": 40, "head_dim": 64},
    "long window": {"model_type": "gemma2", "sliding_window": 100, "head_dim": 64},
    "latent": {"model_type": "deepseek_v3", "first_k_dense_replace": 4, "num_key_value_heads": 4, **_LATENT},
}


def save_model(folder, kind, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**_SMALL | _KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


ADAPTER_CONFIG = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}


def adapter_tensors(seed):
    dice = torch.Generator().manual_seed(seed)
    return {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": torch.randn(shape, generator=dice)
        for layer in range(4)
        for half, shape in (("A", (8, 256)), ("B", (256, 8)))
    }


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(ADAPTER_CONFIG))
    save_file(adapter_tensors(seed), folder / "adapter_model.safetensors")
    return str(folder)
