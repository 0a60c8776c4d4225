"""Every setting of vLLM has a verdict, and the identity follows it."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import vllm
from transformers import LlamaConfig
from vllm import envs
from vllm.config import MambaConfig, SpeculativeConfig
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.lora.request import LoRARequest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from telpher.connector.verdicts import LIBRARY_VERDICTS, Verdict, read_verdicts
from telpher.vllm._defaults import variable_default
from telpher.vllm._factors import adapter_settings, engine_factors
from telpher.vllm._fields import VERDICTS, VERDICTS_FILE
from telpher.vllm._identity import engine_start_ns
from telpher.vllm._models import model_fields
from telpher.vllm._versions import TRIED, release

from .engine import make_config, prompt

# No VllmConfig holds one of these.
NOT_SETTINGS = {"Range", "SpeechToTextParams"}
# Strings in vLLM's source that look like a variable's name.
NOT_VARIABLES = {"VLLM_CUTLASS", "VLLM_DEVICE_CONTROL_ENV_VAR_PLACEHOLDER"}
# Only vLLM's CUDA kernels read it, and a build for CPUs has none.
IN_KERNELS = {"VLLM_CUSTOM_ALLREDUCE_ALGO"}
# Only the older release has it.
DROPPED = {"VLLM_LOOPBACK_IP"}
# A model's own processor may read them, through qwen_vl_utils.
IN_PROCESSORS = {"VIDEO_MAX_PIXELS", "MODEL_SEQ_LEN", "FORCE_QWENVL_VIDEO_READER"}
# The code that computes keys and values, where a variable of any name could decide them.
COMPUTING = re.compile(
    r"(model_executor|models|multimodal|transformers_utils|v1/attention|kernels|lora|third_party/flash_linear)(?!.*/amd/)"
)
LLAVA = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "text_config": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 50000},
}
QUANTISED = {"quantization_config": {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}}


def vllms_fields():
    fields = {}
    for found in pkgutil.iter_modules(vllm.config.__path__, "vllm.config."):
        for name, kind in vars(importlib.import_module(found.name)).items():
            if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == found.name:
                own = [field for field in dataclasses.fields(kind) if field.name in inspect.get_annotations(kind)]
                fields |= {f"{kind.__name__}.{field.name}": field for field in own if name not in NOT_SETTINGS}
    return fields


def vllms_variables():
    names = {name for name in envs.environment_variables if name.startswith("VLLM_")} | IN_KERNELS | IN_PROCESSORS
    for path in (root := Path(vllm.__file__).parent).rglob("*.py"):
        names.update(re.findall(r"""["'](VLLM_[A-Z0-9_]+)["']""", text := path.read_text()))
        if COMPUTING.match(str(path.relative_to(root))):
            names.update(re.findall(r"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)["']""", text))
    return names - NOT_VARIABLES


def held():
    """Leaves out the fields that only the other release has."""
    fields = vllms_fields()
    names = (name for name, verdict in VERDICTS.items() if verdict is Verdict.HELD)
    return {name for name in names if name in fields or name.startswith("VLLM_")}


def identity(engine):
    return engine.identity


def factors(config):
    return engine_factors(config, engine_start_ns(config))


def reconfigure(model, fields):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_every_setting_has_one_verdict():
    settings = {*vllms_fields(), *vllms_variables()}
    listed = Counter(name for name, _ in read_verdicts(VERDICTS_FILE))
    # A dictionary's key counts as its field.
    known = {".".join(name.split(".")[:2]) for name in listed}
    assert sorted(settings - {*listed, *LIBRARY_VERDICTS}) == [], "judge these in verdicts.txt"
    if release() == TRIED[-1]:
        assert known - settings == DROPPED, "vLLM no longer has the others"
    assert [name for name, count in listed.items() if count > 1] == []


def test_no_configuration_is_judged_as_a_whole():
    """Its new fields would go unseen at run time."""
    fields = vllms_fields()
    kinds = {name.split(".")[0] for name in fields}
    parts = {name for name, field in fields.items() if kinds & set(re.findall(r"\w+", str(field.type)))}
    copies = {f"SpeculativeConfig.{name}_config" for name in ("target_model", "target_parallel", "draft_parallel")}
    assert {name for name in parts if VERDICTS[name] not in (Verdict.PART, Verdict.HELD)} == copies


def test_what_is_listed_as_held_is_in_the_identity(model):
    reconfigure(model, LLAVA)
    config = make_config(model, {}, max_model_len=512)
    config.model_config.quantization_config = QuantizationConfigArgs(linear=QuantSpec())
    owners = {
        "ModelConfig": config.model_config,
        "MultiModalConfig": config.model_config.multimodal_config,
        "QuantizationConfigArgs": config.model_config.quantization_config,
        "QuantSpec": config.model_config.quantization_config.linear,
    }

    config.model_config.hf_config.auto_map = {}
    other = LlamaConfig(rms_norm_eps=0.125)
    changes = {"runner": {"runner_type": "pooling"}, "hf_config": {"hf_config": other}}
    changes["hf_text_config"] = {"hf_text_config": other}
    first = model_fields(config, [], by_name=False)
    for name in held() - {*HELD_BY_THE_ENGINE, *HELD_BY_AN_ADAPTER}:
        owner, field = name.split(".")
        with mock.patch.dict(vars(owners[owner]), changes.get(field, {field: 0.125})):
            assert model_fields(config, [], by_name=False) != first, name
    assert held() > {*HELD_BY_THE_ENGINE, *HELD_BY_AN_ADAPTER}


HELD_BY_THE_ENGINE = {
    "VllmConfig.num_hash_lookahead_tokens": {"adjust": lambda config: setattr(config, "num_hash_lookahead_tokens", 1)},
    "CacheConfig.cache_dtype": {"adjust": lambda config: setattr(config.cache_config, "cache_dtype", "fp8")},
    "VLLM_BATCH_INVARIANT": "1",
}
HELD_IF_OPAQUE = {
    "CacheConfig.kv_cache_layout": {"layout": "LBNHC"},
    "ParallelConfig.tensor_parallel_size": {"tensor_parallel_size": 2},
    "VLLM_KV_CACHE_LAYOUT": "LBHNC",
    "VLLM_SSM_CONV_STATE_LAYOUT": "DS",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1",
}
HELD_BY_AN_ADAPTER = {
    "LoRAConfig.lora_dtype": "float16",
    "LoRAConfig.target_modules": ["o_proj"],
    "LoRAConfig.enable_tower_connector_lora": True,
}


@pytest.mark.parametrize("name", HELD_BY_THE_ENGINE | HELD_IF_OPAQUE)
def test_what_the_engine_holds(start, monkeypatch, name):
    first, change = identity(start()), (HELD_BY_THE_ENGINE | HELD_IF_OPAQUE)[name]
    if isinstance(change, str):
        monkeypatch.setenv(name, change)
    other = identity(start(**{} if isinstance(change, str) else change))
    assert dataclasses.replace(other, extra={name: other.extra[name] for name in first.extra}) != first


def test_what_an_adapter_holds(start, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_model.safetensors").write_bytes(b"first")

    def ask(**changes):
        engine = start(enable_lora=True, adjust=lambda config: vars(config.lora_config).update(changes))
        return engine.ask(prompt(200), lora_request=LoRARequest("sql", 1, str(folder)))

    assert [ask(), ask()] == [0, 192]
    assert [ask(**{name.split(".")[1]: value}) for name, value in HELD_BY_AN_ADAPTER.items()] == [0, 0, 0]


def test_a_default_is_what_an_unset_variable_gives(monkeypatch):
    names = [name for name, verdict in VERDICTS.items() if verdict is not Verdict.HARMLESS]
    names = [name for name in names if name in envs.environment_variables]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    unset = [getattr(envs, name) for name in names]
    for name in names:
        monkeypatch.setenv(name, "7")
    assert [variable_default(name) for name in names] == unset


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {}),
        ({}, {"tensor_parallel_size": 2, "enable_lora": True, "max_lora_rank": 64, "seed": 3}),
        ({}, {"moe_backend": "triton", "gdn_prefill_backend": "triton", "compilation_config": {"custom_ops": ["all"]}}),
        ({}, {"enable_lora": True, "enable_lora_embedding_modules": True}),
        (LLAVA, {}),
        (QUANTISED, {}),
    ],
    ids=str,
)
def test_an_ordinary_engine_has_no_further_entries(model, fields, arguments):
    reconfigure(model, fields)
    assert factors(make_config(model, {}, max_model_len=512, **arguments)) == ({}, [])


@pytest.mark.parametrize("fields", [{}, LLAVA, QUANTISED], ids=["text", "media", "quantised"])
@pytest.mark.parametrize("batch_invariant", "01")
def test_the_command_lines_defaults_add_no_entries(model, monkeypatch, fields, batch_invariant):
    reconfigure(model, fields)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", batch_invariant)
    parser = vllm.AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    flags = parser.parse_args(["--model", str(model), "--skip-tokenizer-init", "--max-model-len", "512"])
    assert factors(vllm.AsyncEngineArgs.from_cli_args(flags).create_engine_config()) == ({}, [])


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle"])
def test_an_engine_with_drafts_has_no_further_entries(model, method):
    config = make_config(model, {}, max_model_len=512)
    config.speculative_config = SpeculativeConfig(
        method=method,
        model=None if method == "ngram" else str(model),
        num_speculative_tokens=2,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    assert factors(config) == ({}, [])


@pytest.mark.parametrize(
    "variables",
    [
        {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_USAGE_SOURCE": "production-docker-image", "VLLM_DIST_IDENT": "1"},
        {"VLLM_FLOAT32_MATMUL_PRECISION": "highest", "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": ""},
        {"VLLM_USE_DEEP_GEMM": "0", "VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic", "VLLM_USE_TRITON_AWQ": "1"},
        {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLA_USE_TMA": "1", "VIDEO_MAX_PIXELS": "1000", "OTHER": "1"},
        {"VLLM_SERVICE_HOST": "192.0.2.1", "VLLM_SERVICE_PORT_HTTP": "80", "VLLM_PORT_80_TCP_ADDR": "192.0.2.1"},
        {"VLLM_A_B_SERVICE_HOST": "192.0.2.1", "VLLM_A_B_PORT": "tcp://192.0.2.1:80", "VLLM_A_B_PORT_80_TCP": "80"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_variables_that_split_nothing(start, monkeypatch, variables):
    start().ask(prompt(200))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert start().ask(prompt(200)) == 192


@pytest.mark.parametrize(
    ("name", "value", "other"),
    [
        ("VLLM_FLOAT32_MATMUL_PRECISION", "high", "medium"),
        ("VLLM_OF_THE_FUTURE", "1", ""),
        ("ONEDNN_DEFAULT_FPMATH_MODE", "BF16", "F16"),
        # It looks like a Service's, but there is none.
        ("VLLM_FUTURE_PORT", "1", "2"),
    ],
)
def test_a_deciding_variable(start, monkeypatch, name, value, other):
    (plain := start()).ask(prompt(200))
    monkeypatch.setenv(name, value)
    assert [start().ask(prompt(200)) for _ in range(2)] == [0, 192]
    assert set(identity(start()).extra) == set(identity(plain).extra) | {name}
    monkeypatch.setenv(name, other)
    assert start().ask(prompt(200)) == 0


def test_an_unknown_variable_is_logged_without_its_value(model, monkeypatch):
    monkeypatch.setenv("VLLM_NEW_TOKEN", "hunter2")
    with mock.patch("telpher.vllm._factors.logger") as logger:
        found = factors(make_config(model, {}))
    [call] = logger.warning_once.call_args_list
    assert "VLLM_NEW_TOKEN" in str(call)
    assert "hunter2" not in str((call, found))


def test_an_unknown_field(start):
    @dataclasses.dataclass
    class Newer(MambaConfig):
        rounds_down: object = False

    def engine(value):
        return start(adjust=lambda config: setattr(config, "mamba_config", Newer(rounds_down=value)))

    (plain := start()).ask(prompt(200))
    assert [engine(value).ask(prompt(200)) for value in (False, True, True, round, round)] == [192, 0, 192, 0, 0]
    assert set(identity(engine(True)).extra) == set(identity(plain).extra) | {"mamba_config.rounds_down"}


def test_a_dictionary_is_judged_by_its_keys(start):
    def ask(**options):
        return start(additional_config=options).ask(prompt(200))

    assert [ask(), ask(gdn_prefill_backend="triton"), ask(a=1, b=2), ask(b=2, a=1), ask(a=2)] == [0, 192, 0, 192, 0]


@pytest.mark.parametrize("settings", [{}, {"weights": "step 1"}], ids=str)
def test_simulated_routing_shares_nothing(start, monkeypatch, settings):
    start(settings=settings).ask(prompt(200))
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
        engine = start(settings=settings, enable_prefix_caching=False)
        assert [engine.ask(prompt(300)) for _ in range(2)] == [0, 288]
        assert start(settings=settings).ask(prompt(300)) == 0
        # Its ranks still have to agree.
        assert start(settings=settings, tensor_parallel_size=2).ask(prompt(300)) == 0
    assert start(settings=settings).ask(prompt(300)) == 192


def test_what_cannot_be_compared(model):
    config = make_config(model, {})
    config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"] = lambda graph: None
    pass_name = "compilation_config.inductor_compile_config.post_grad_custom_post_pass"
    assert factors(config) == ({}, [pass_name])


def test_an_encoders_scales_count_by_content(model, start, tmp_path):
    reconfigure(model, LLAVA)
    first, copy = tmp_path / "scales.json", tmp_path / "copy.json"

    def ask(path, meanwhile=None):
        options = {"mm_encoder_attn_dtype": "fp8", "mm_encoder_fp8_scale_path": str(path)}
        return start(language_model_only=True, adjust=meanwhile, **options).ask(prompt(200))

    for path in first, copy:
        path.write_text('{"attn": {"q": 1, "k": 1, "v": 1}}')
    assert [ask(first), ask(copy)] == [0, 192]
    first.write_text('{"attn": {"q": 2, "k": 1, "v": 1}}')
    assert [ask(first), ask(first)] == [0, 192]
    # The workers may have read either content, or none.
    assert ask(copy, lambda _: copy.write_bytes(first.read_bytes())) == 0
    assert ask(copy, lambda _: copy.unlink()) == 0


def test_a_quantisation_file_counts_by_content(start, tmp_path):
    path = tmp_path / "torchao.json"

    def ask(text):
        path.write_text(text)
        return start(hf_overrides={"quantization_config_file": str(path)}).ask(prompt(200))

    assert [ask("int8"), ask("int8"), ask("int4")] == [0, 192, 0]


@pytest.mark.parametrize(
    ("fields", "variables", "arguments", "entries"),
    [
        (QUANTISED, {}, {"linear_backend": "marlin"}, ["kernel_config.linear_backend"]),
        (QUANTISED, {"VLLM_CPU_INT4_W4A8": "0"}, {}, ["VLLM_CPU_INT4_W4A8"]),
        # That is its default, but asking for it changes vLLM's choice.
        (QUANTISED, {"VLLM_USE_DEEP_GEMM": "1"}, {}, ["VLLM_USE_DEEP_GEMM"]),
        (LLAVA, {"VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic"}, {}, ["VLLM_VIDEO_LOADER_BACKEND"]),
        (LLAVA, {"XHS_VIDEO_JPEG_QUALITY": "30"}, {}, ["XHS_VIDEO_JPEG_QUALITY"]),
    ],
    ids=["kernel", "activations", "asked for", "video", "frames"],
)
def test_settings_that_decide_for_some_models(model, monkeypatch, fields, variables, arguments, entries):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert factors(make_config(model, {}, max_model_len=512, **arguments)) == ({}, [])
    reconfigure(model, fields)
    assert list(factors(make_config(model, {}, max_model_len=512, **arguments)).fields) == entries


@pytest.mark.parametrize("fields", [{}, LLAVA], ids=["text", "media"])
def test_rounding_decides_in_batch_invariant_mode(model, monkeypatch, fields):
    reconfigure(model, fields)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")

    def entries(**arguments):
        config = vllm.EngineArgs(str(model), skip_tokenizer_init=True, max_model_len=512, **arguments)
        config = config.create_engine_config()
        before = repr(dataclasses.astuple(config.cache_config)), config.instance_id, config.model_config.enforce_eager
        digests, unprovable = factors(config)
        after = repr(dataclasses.astuple(config.cache_config)), config.instance_id, config.model_config.enforce_eager
        assert (unprovable, after) == ([], before)
        return set(digests)

    assert entries() == entries(max_num_seqs=3, tensor_parallel_size=2) == set()
    assert "compilation_config.mode" in entries(enforce_eager=True)
    assert entries(moe_backend="triton") == {"kernel_config.moe_backend"}
    monkeypatch.setenv("VLLM_CPU_ATTN_SPLIT_KV", "0")
    assert entries() == {"VLLM_CPU_ATTN_SPLIT_KV"}


def test_settings_of_adapters(model, monkeypatch):
    def settings(**arguments):
        return adapter_settings(make_config(model, {}, enable_lora=True, **arguments))

    assert adapter_settings(make_config(model, {})) == settings() == settings(max_loras=4, max_lora_rank=64) == {}
    assert settings(enable_lora_embedding_modules=True) == {"lora_config.enable_embedding_modules": "True"}
    for name in "enable_moe_shared_loras", "enable_mixed_moe_lora_format":
        assert settings(**{name: True}) == {f"lora_config.{name}": "True"}
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert settings() == {}
    assert settings(max_lora_rank=64) == {"lora_config.max_lora_rank": "64"}
