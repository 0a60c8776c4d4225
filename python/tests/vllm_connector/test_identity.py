"""A harmless restart keeps its hits, whatever decides the values does not, and the log says which it was."""

import importlib.util
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import eventually
from vllm.config import AttentionConfig, ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseMultiModalProcessor, BaseProcessingInfo

import telpher
from telpher.vllm._models import SAMPLES_BY_DEFAULTS, SIZED_BY_LENGTH, model_fields
from telpher.vllm._writers import BACKENDS

from .engine import Engine, make_config, prompt
from .rows import RowRank, as_rows
from .test_factors import LLAVA, QUANTISED, reconfigure

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 512, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


@pytest.fixture
def ask(model, server):
    def ask(path=model, ranks=1, settings=None, **options):
        settings = {"server": str(server.socket), "chunk_tokens": 64, "prefill_tokens_per_second": 1} | (settings or {})
        engine = Engine(path, settings, **as_rows(ranks) | options)
        try:
            return engine.ask(prompt(200))
        finally:
            engine.close()

    return ask


@pytest.fixture
def log():
    with mock.patch("telpher.connector.survey.logger") as logger:
        yield lambda: "\n".join(call.args[0] % call.args[1:] for call in logger.info.call_args_list)


def test_harmless_restarts(ask, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    assert ask(max_model_len=1024) == 0
    changes = [
        {"max_model_len": 2048},
        {"override_generation_config": {"temperature": 0.5}},
        {"path": f"{model}/"},
        {"path": copy, "served_model_name": "other"},
        {"max_logprobs": 5, "generation_config": "vllm", "trust_remote_code": True},
        {"attention_config": AttentionConfig(flash_attn_version=2)},
    ]
    assert [ask(**change) for change in changes] == [192] * len(changes)


def test_the_same_files_from_the_hub_and_from_a_folder(ask, model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--org--model", "a" * 40
    shutil.copytree(model, repository / "snapshots" / commit)

    def from_hub(config):
        """Is what vLLM makes of a repository's name, without asking the hub."""
        config.model_config.model, config.model_config.revision = "org/model", commit
        config.model_config.hf_config._name_or_path, config.model_config.hf_config._commit_hash = "org/model", commit

    assert [ask(adjust=from_hub, download_dir=str(tmp_path / "hub")), ask()] == [0, 192]


def test_weights_without_a_fingerprint_keep_their_models_name(ask, model, tmp_path):
    other, named = shutil.copytree(model, tmp_path / "other"), {"weights": "latest"}
    assert [ask(path, settings=named) for path in (model, other, f"{model}/")] == [0, 0, 192]


def test_the_length_decides_with_long_context_rope(ask, model):
    reconfigure(model, {"rope_parameters": LONG_ROPE})
    assert [ask(max_model_len=length) for length in (512, 1024, 512)] == [0, 0, 192]


def test_a_length_that_was_fitted_after_the_model_was_built(ask, model):
    reconfigure(model, {"rope_parameters": LONG_ROPE})
    assert [ask(), ask(adjust=lambda config: setattr(config.model_config, "original_max_model_len", -1))] == [0, 0]


def test_what_llama_4_reads_decides_for_it(ask):
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM

    class Llama4Rank(RowRank):
        def make_model(self, config):
            model = Llama4ForCausalLM.__new__(Llama4ForCausalLM)
            torch.nn.Module.__init__(model)
            model.weight = super().make_model(config).weight
            return model

    changes = [{}, {"max_model_len": 1024}, {"override_generation_config": {"attn_temperature_tuning": True}}]
    changes += [{"override_generation_config": {"temperature": 0.5}}]
    assert [ask(make_rank=Llama4Rank, **change) for change in changes] == [0, 0, 0, 192]


def test_the_length_does_not_decide_for_a_model_with_its_own_embedding(ask):
    """Gemma's scales its rows, so vLLM gives it a base class from the file that also adjusts long-context RoPE."""
    from vllm.model_executor.models.transformers.utils import _VocabParallelEmbeddingBase

    embedding = _VocabParallelEmbeddingBase.__new__(_VocabParallelEmbeddingBase)
    torch.nn.Module.__init__(embedding)
    embedding.weight = torch.nn.Parameter(torch.zeros(256, 256), requires_grad=False)
    with mock.patch.object(RowRank, "make_model", return_value=embedding):
        assert [ask(max_model_len=length) for length in (512, 1024)] == [0, 192]


def test_what_a_processor_reads_decides_for_its_model(ask):
    """Dots3's samples a video to fit the length, and a key has only the video's hash and where it begins."""

    class FittingInfo(BaseProcessingInfo):
        def count_frames(self):
            return self.ctx.model_config.max_model_len // 64

    def ask_with(info, length):
        register = MULTIMODAL_REGISTRY.register_processor(BaseMultiModalProcessor, info=info, dummy_inputs=None)
        kind = register(type("Model", (torch.nn.Linear,), {"__module__": torch.nn.Linear.__module__}))
        with mock.patch.object(RowRank, "make_model", return_value=kind(256, 256).requires_grad_(False)):
            return ask(max_model_len=length)

    assert [ask_with(BaseProcessingInfo, length) for length in (512, 1024)] == [0, 192]
    assert [ask_with(FittingInfo, length) for length in (512, 1024, 512)] == [0, 0, 192]


def test_a_missing_tower_decides_whatever_the_role(ask, model):
    """vLLM lets embeddings stand in for media in every engine that loads KV, and not in one that only stores."""

    def ask_with(images, role="kv_both"):
        with mock.patch.object(ModelConfig, "supports_multimodal_inputs", False):
            return ask(limit_mm_per_prompt={"image": images}, transfer={"kv_role": role})

    reconfigure(model, LLAVA)
    assert [ask_with(1), ask_with(2), ask_with(0, "kv_producer"), ask_with(0, "kv_consumer")] == [0, 192, 0, 199]


def test_attention_within_an_image_decides(model):
    """Without a tower, only --enable-mm-embeds keeps that on. vLLM then allows embeddings in both engines."""
    text = {"model_type": "gemma3_text", "vocab_size": 50000}
    reconfigure(
        model, {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    )
    configs = [make_config(model, {}, limit_mm_per_prompt={"image": 0}, enable_mm_embeds=on) for on in (False, True)]
    assert [config.model_config.multimodal_config.enable_mm_embeds for config in configs] == [True, True]
    assert [config.model_config.is_mm_prefix_lm for config in configs] == [False, True]
    causal, bidirectional = (model_fields(config, [], by_name=False) for config in configs)
    assert causal != bidirectional


@pytest.mark.parametrize("loader", ["sharded_state", "runai_streamer_sharded"])
def test_a_checkpoint_for_each_rank_is_bound_to_the_ranks(ask, loader):
    """With fewer ranks than it was saved by, vLLM warns and runs on a part of each tensor."""
    assert [ask(ranks=ranks, load_format=loader) for ranks in (2, 1, 2)] == [0, 0, 192]


def test_dummy_weights_are_bound_to_the_ranks_and_the_device(ask):
    def ask_on(hardware, ranks, loader="dummy"):
        with mock.patch("telpher.vllm._identity.hardware", return_value=hardware):
            return ask(ranks=ranks, load_format=loader, settings={"weights": "latest"})

    hits = [ask_on("cuda 9.0", 2), ask_on("cuda 9.0", 1), ask_on("x86_64", 2), ask_on("cuda 9.0", 2, "auto")]
    assert (hits, ask_on("cuda 9.0", 2)) == ([0, 0, 0, 0], 192)


@pytest.mark.parametrize(
    ("fields", "options", "loaded"),
    [
        (QUANTISED, {}, 192),
        ({}, {"adjust": lambda config: setattr(config.model_config, "quantization", "fp8_per_tensor")}, 0),
        ({"quantization_config": QUANTISED["quantization_config"] | {"note": {"strategy": "attn_head"}}}, {}, 0),
    ],
    ids=["in the checkpoint", "at load time", "scales by head"],
)
def test_quantisation_by_shard_is_bound_to_the_ranks(ask, model, fields, options, loaded):
    reconfigure(model, fields)
    assert [ask(ranks=ranks, **options) for ranks in (2, 1, 2)] == [0, loaded, 192]


def test_the_hardware_decides_for_a_quantised_model(ask, model):
    def ask_on(hardware):
        with mock.patch("telpher.vllm._identity.hardware", return_value=hardware):
            return ask()

    assert [ask_on("cuda 8.0"), ask_on("cuda 9.0")] == [0, 192]
    reconfigure(model, QUANTISED)
    assert [ask_on("cuda 8.0"), ask_on("cuda 9.0")] == [0, 0]


@pytest.mark.parametrize(("fields", "name"), [(QUANTISED, "hf_quant_config.json"), (LLAVA, "preprocessor_config.json")])
def test_files_beside_the_weights(ask, model, fields, name):
    def ask_with(text):
        (model / name).write_text(text)
        return ask(language_model_only=True)

    reconfigure(model, fields)
    assert [ask_with("{}"), ask_with("{}"), ask_with('{"a": 1}')] == [0, 192, 0]


def test_the_log_names_the_identity_and_the_fields_that_differ(ask, log):
    ask()
    [digest] = re.findall(r"this engine is (\w{16}), and this host has nothing of it$", log())
    ask()
    assert re.search(rf"{digest}, and this host has 3 chunks \(.*\) of it$", log())
    ask(hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})
    assert log().endswith("differs: 'extra.config.rope_parameters.rope_theta' is '10000.0' there and '500000.0' here")
    assert f"of {digest}, for" in log()


def test_the_log_names_other_weights(ask, model, log):
    ask()
    (model / "pytorch_model.bin").write_bytes(b"other weights")
    ask()
    assert re.search(r"differs: 'weights' is '\w+' there and '\w+' here$", log())


def test_the_log_waits_for_a_server(start, server, log):
    server.stop()
    start()
    assert log() == ""
    server.start()
    eventually(lambda: "has nothing" in log())


def test_no_secret_is_written_in_clear(ask, server, monkeypatch):
    monkeypatch.setenv("VLLM_NEW_TOKEN", "hunter2")
    ask(hf_overrides={"api_key": "hunter2"}, additional_config={"password": "hunter2"}, hf_token="hunter2")
    with telpher.Cache(server=server.socket) as cache:
        [listed] = cache.identities()
    assert {"extra.VLLM_NEW_TOKEN", "extra.config.api_key", "extra.additional_config"} <= set(listed.fields)
    assert "hunter2" not in repr(listed)


def test_what_is_listed_as_read_is_in_vllm():
    """A back end that was renamed would silently become opaque. Those for GPUs cannot be imported everywhere."""
    root = Path(importlib.util.find_spec("vllm").origin).parent
    for backend in BACKENDS:
        module, name = backend.rsplit(".", 1)
        assert f"\nclass {name}(" in (root / f"v1/attention/backends/{module.replace('.', '/')}.py").read_text()
    for modules, setting in (SIZED_BY_LENGTH, "max_model_len"), (SAMPLES_BY_DEFAULTS, "generation_config"):
        for module in modules:
            assert setting in (root.parent / f"{module.replace('.', '/')}.py").read_text(), module
