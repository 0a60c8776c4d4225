"""In a real vLLM: adapters and media that change under their names, and KV that must not be kept."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from servers import stats
from tokenizers import Tokenizer, models
from vllm.lora.request import LoRARequest

from .real import SMALL, random_prompt, save_model

PROMPT = random_prompt(0)
WITH_LORA = {"enable_lora": True, "dtype": "bfloat16", "enable_prefix_caching": False}
IMAGE_TOKEN = 3


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    targets = {"layers.0.self_attn.v_proj.lora_A.weight": (8, 128), "layers.0.self_attn.v_proj.lora_B.weight": (128, 8)}
    targets |= {"embed_tokens.lora_embedding_A": (8, 512), "embed_tokens.lora_embedding_B": (128, 8)}
    tensors = {f"base_model.model.model.{name}": torch.randn(shape) / 4 for name, shape in targets.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "embed_tokens"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_an_adapters_embeddings(start_real, tmp_path):
    model, adapter = save_model(tmp_path / "model"), LoRARequest("a", 1, save_adapter(tmp_path / "a", 1))
    engine = start_real(model, **WITH_LORA)
    without = engine.ask(PROMPT, adapter=adapter)
    assert engine.ask(PROMPT, adapter=adapter).cached == 512
    engine.close()
    answer = start_real(model, **WITH_LORA, enable_lora_embedding_modules=True).ask(PROMPT, adapter=adapter)
    assert answer.cached == 0
    assert answer.logprobs != without.logprobs


def test_adapters_that_are_replaced_in_place(start_real, tmp_path):
    first, other = save_adapter(tmp_path / "first", 1), save_adapter(tmp_path / "other", 2)
    engine = start_real(save_model(tmp_path / "model"), **WITH_LORA)

    def replace(adapter, path):
        """As vLLM's server does it: the requests never carry load_inplace."""
        before = engine.ask(PROMPT, adapter=adapter)
        replacement = LoRARequest(adapter.name, adapter.adapter_id, path, load_inplace=True)
        engine.call("llm_engine.engine_core.add_lora", replacement)
        after = engine.ask(PROMPT, adapter=adapter)
        assert after[:2] == engine.truth(PROMPT, adapter=adapter)[:2] != before[:2]

    replace(LoRARequest("from another path", 1, first), other)

    # The worker has read these files before they change, and no request has seen them until after.
    adapter = LoRARequest("from the same path", 2, save_adapter(tmp_path / "late", 3))
    engine.call("llm_engine.add_lora", adapter)
    shutil.copytree(other, adapter.path, dirs_exist_ok=True)
    replace(adapter, adapter.path)


def save_llava(folder):
    torch.manual_seed(0)
    eye = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**eye, image_size=32, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SMALL), image_token_index=IMAGE_TOKEN
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM knows the tower's weights by their names in published checkpoints.
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}
    save_file(renamed, folder / "model.safetensors")
    words = {"<image>" if token == IMAGE_TOKEN else f"w{token}": token for token in range(512)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "w0")), extra_special_tokens={"image_token": "<image>"}
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1).save_pretrained(folder)
    return folder


def test_another_image_under_an_old_uuid(start_real, tmp_path):
    tokens = [*PROMPT[:300], IMAGE_TOKEN, *PROMPT[300:]]
    named = [
        {"multi_modal_uuids": {"image": ["cat"]}},
        {"multi_modal_uuids": {"image": ["dog"]}, "mm_processor_kwargs": {"do_normalize": False}},
    ]
    red, blue = ({"image": Image.new("RGB", (32, 32), colour)} for colour in ("red", "blue"))
    engine = start_real(save_llava(tmp_path), skip_tokenizer_init=False)
    before = [engine.ask(tokens, multi_modal_data=red, **name) for name in [*named, {}]]
    assert engine.call("reset_prefix_cache")
    assert engine.ask(tokens, multi_modal_data=red, **named[0]).cached == 512, "its own engine may use it"
    engine.close()

    engine = start_real(tmp_path, skip_tokenizer_init=False)
    for name, old in zip(named, before, strict=False):
        answer = engine.ask(tokens, multi_modal_data=blue, **name)
        assert answer.equals(engine.truth(tokens, multi_modal_data=blue, **name))
        assert answer.logprobs != old.logprobs
        assert 256 <= answer.cached <= 300, "the text before the image is shared"
    assert engine.ask(tokens, multi_modal_data=red).cached == 512, "an image that is named by its contents is too"


def test_a_step_that_vllm_rejects(start_real, tmp_path, server):
    model = transformers.LlamaForCausalLM.from_pretrained(save_model(tmp_path / "sound"))
    model.model.embed_tokens.weight.data[IMAGE_TOKEN] = torch.nan
    model.save_pretrained(tmp_path / "model")
    switches = {"VLLM_COMPUTE_NANS_IN_LOGITS": "1", "VLLM_RAISE_ON_LOGIT_NANS": "1"}
    engine = start_real(tmp_path / "model", environment=switches)
    engine.ask(PROMPT)
    with pytest.raises(Exception, match="NaN"):
        engine.ask([*random_prompt(1)[:-1], IMAGE_TOKEN])
    engine.close()
    assert stats(server.socket).chunks == 2


def test_what_another_connector_loads(start_real, tmp_path, server):
    engine = start_real(
        save_model(tmp_path), beside=[None, {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}]
    )
    assert engine.ask(PROMPT).cached == 514
    engine.close()
    assert stats(server.socket).chunks == 0


def test_a_requests_limits(start_real, tmp_path, server):
    engine = start_real(save_model(tmp_path), enable_prefix_caching=False)
    engine.ask(PROMPT, limits={"max_offload_tokens": 0})
    assert engine.ask(PROMPT).cached == 0
    assert [engine.ask(PROMPT, limits={"max_load_tokens": most}).cached for most in (0, 256, 999)] == [0, 256, 512]
