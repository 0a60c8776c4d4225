"""Small random models, whose answers change with any wrong key or value."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

_SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 4}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_LATENT = {"model_type": "deepseek_v3", "first_k_dense_replace": 4, "moe_layer_freq": 1, "num_key_value_heads": 4}
_LATENT |= {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_LATENT |= {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}}
_LATENT |= {"initializer_range": 0.06}
_WINDOWS = {"model_type": "mellum", "head_dim": 64, "mlp_layer_types": ["dense"] * 4}
_WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_RECURRENT = {"model_type": "nemotron_h", "layers_block_type": ["mamba", "attention", "mlp", "mamba"], "head_dim": 64}
_RECURRENT |= {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 64}
_KINDS = {
    "llama": {"model_type": "llama"},
    "window": _WINDOWS | {"sliding_window": 40},
    "long window": _WINDOWS | {"sliding_window": 100},
    "latent": _LATENT,
    "recurrent": _RECURRENT,
}


def save_model(folder, kind, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**_SMALL | _KINDS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if kind == "recurrent":
        # SGLang knows the layers by their names in published checkpoints.
        saved = json.loads((folder / "config.json").read_text()) | _RECURRENT | {"mamba_n_groups": 2}
        del saved["mtp_layers_block_type"], saved["time_step_limit"]
        (folder / "config.json").write_text(json.dumps(saved))
    return folder


IMAGE_TOKENS = 64


def save_model_with_eyes(folder):
    torch.manual_seed(0)
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = ["<pad>", "<eos>", "<bos>", *(f"w{token}" for token in range(3, 509)), *marks.values()]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=marks, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>"
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS).save_pretrained(folder)
    eye = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=_SMALL | {"head_dim": 64, "initializer_range": 0.02},
        vision_config=eye | {"image_size": 64, "patch_size": 8, "vision_use_head": False},
        **{"boi_token_index": 509, "eoi_token_index": 510, "image_token_index": 511},
        mm_tokens_per_image=IMAGE_TOKENS,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.5)
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}
    save_file(renamed, folder / "model.safetensors")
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
