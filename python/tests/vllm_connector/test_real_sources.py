"""A real vLLM takes no chunk from an engine with other routing, or with other weights outside its own folder."""

import json

import torch
import transformers
from safetensors.torch import save_file
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import DistributionBasedRouting

from .real import random_prompt, save_model

PROMPT = random_prompt(0)
WHISPER = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}


def answers_of_one_run(start_real, folder, **options):
    """Returns a new engine's answer, and the true one."""
    engine = start_real(folder, dtype="bfloat16", **options)
    answers = engine.ask(PROMPT), engine.truth(PROMPT)
    engine.close()
    return answers


def number_experts_in_32_bits():
    """The CPU's kernel refuses the simulator's 64."""
    sample = DistributionBasedRouting._sample_expert_ids
    DistributionBasedRouting._sample_expert_ids = lambda *arguments: sample(*arguments).int()


def test_simulated_routing(start_real, tmp_path):
    model = save_model(tmp_path / "model", kind="mixtral", num_local_experts=4, num_experts_per_tok=1)
    switch = {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}
    simulated, _ = answers_of_one_run(start_real, model, environment=switch, prepare=number_experts_in_32_bits)
    answer, truth = answers_of_one_run(start_real, model)
    assert answer == truth != simulated


def test_a_second_repository(start_real, tmp_path):
    """Ultravox keeps only a projector, and names the language model."""
    (folder := tmp_path / "model").mkdir()
    text = save_model(tmp_path / "text")
    config = {"architectures": ["UltravoxModel"], "model_type": "ultravox", "text_model_id": text}
    (folder / "config.json").write_text(json.dumps(config | {"audio_config": WHISPER, "vocab_size": 512}))
    save_file({"multi_modal_projector.ln_pre.weight": torch.ones(512)}, folder / "model.safetensors")
    (first, _), (again, _) = (answers_of_one_run(start_real, folder, language_model_only=True) for _ in range(2))
    assert again.cached == 512
    save_model(text, seed=1)
    answer, truth = answers_of_one_run(start_real, folder, language_model_only=True)
    assert answer == truth != first


def test_a_subfolder(start_real, tmp_path):
    """Kimi-Audio keeps its audio tower in one. No audio is sent, so only the hits are judged."""
    save_model(folder := tmp_path / "model", kind="qwen2")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["MoonshotKimiaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    transformers.WhisperConfig(**WHISPER).save_pretrained(tower := folder / "whisper-large-v3")
    hits = []
    for value in 1.0, 1.0, 2.0:
        save_file({"model.encoder.layer_norm.weight": torch.full((64,), value)}, tower / "model.safetensors")
        hits.append(answers_of_one_run(start_real, folder, language_model_only=True)[0].cached)
    assert hits == [0, 512, 0]
