"""A request hits only what was computed from the same inputs, by an engine that computes the same."""

import shutil
from pathlib import Path

import pytest

from .engine import prompt
from .models import ADAPTER_CONFIG, adapter_tensors, save_adapter

TEXT = prompt(200)
LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["o_proj"], "lora_backend": "torch_native"}


def test_salts_and_extra_keys(start):
    engine = start()
    spaces = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {"extra_key": "a", "cache_salt": "b"}]
    assert [engine.ask(TEXT, **space).cached for space in spaces] == [0] * 5
    engine.flush()
    assert [engine.ask(TEXT, **space).cached for space in spaces] == [192] * 5


def test_an_adapter_counts_by_its_weights(start, tmp_path):
    path = save_adapter(tmp_path / "adapter", 0)
    first = start(**LORA, lora_paths=[f"one={path}"])
    plain, adapted = first.ask(TEXT), first.ask(TEXT, lora_path="one")
    assert (plain.cached, adapted.cached) == (0, 0)
    assert plain.logprobs != adapted.logprobs
    copy = str(shutil.copytree(path, tmp_path / "copy"))
    save_adapter(tmp_path / "adapter", 1)
    second = start(**LORA, lora_paths=[f"one={path}"])
    assert second.hit(TEXT, lora_path="one") == 0
    second.call(lambda own: own.load_lora_adapter("two", copy))
    second.call(lambda own: own.load_lora_adapter_from_tensors("three", adapter_tensors(0), ADAPTER_CONFIG))
    assert [second.ask(TEXT, lora_path=name).check(adapted) for name in ("two", "three")] == [192, 192]
    second.call(lambda own: own.unload_lora_adapter("two"))
    second.call(lambda own: own.load_lora_adapter_from_tensors("two", adapter_tensors(2), ADAPTER_CONFIG))
    assert second.hit(TEXT, lora_path="two") == 0


def test_an_adapters_file_is_overwritten_before_its_first_use(start, tmp_path):
    path, other = save_adapter(tmp_path / "adapter", 0), save_adapter(tmp_path / "other", 1)
    copy = shutil.copytree(path, tmp_path / "copy")
    engine = start(**LORA, lora_paths=[f"one={path}"])
    with Path(path, "adapter_model.safetensors").open("r+b") as file:
        file.write(Path(other, "adapter_model.safetensors").read_bytes())
    engine.ask(TEXT, lora_path="one")
    assert start(**LORA, lora_paths=[f"one={copy}"]).hit(TEXT, lora_path="one") == 192


def test_an_extra_key_that_is_an_adapters_id(start, tmp_path):
    options = LORA | {"lora_paths": [f"one={save_adapter(tmp_path / 'adapter', 0)}"]}
    engine = start(**options)
    [adapter_id] = engine.inside(lambda scheduler: list(scheduler.tp_worker.model_runner.lora_manager.loras))
    engine.ask(TEXT, extra_key=adapter_id)
    assert engine.ask(TEXT, lora_path="one").cached, "SGLang's tree takes the two for the same"
    assert start(**options).hit(TEXT, lora_path="one") == 0


def test_what_does_not_decide(start, models, tmp_path):
    start().ask(TEXT)
    options = {"context_length": 1024, "max_total_tokens": 2048, "random_seed": 7, "chunked_prefill_size": 128}
    engine = start(shutil.copytree(models(), tmp_path / "copy"), variables={"SGLANG_LOG_MS": "1"}, **options)
    assert engine.hit(TEXT) == 192
    assert "agree with this one" not in engine.log()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"json_model_override_args": '{"rms_norm_eps": 0.01}'}, "'extra.config.rms_norm_eps' is '1e-06' there"),
        ({"enable_tf32_matmul": True}, "'extra.enable_tf32_matmul' is None there and 'True' here"),
        ({"variables": {"NVIDIA_TF32_OVERRIDE": "1"}}, "'extra.NVIDIA_TF32_OVERRIDE' is None there"),
        ({"variables": {"SGLANG_SOMETHING_NEW": "secret"}}, "agree with this one on SGLANG_SOMETHING_NEW"),
        ({"variables": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}}, "shares nothing with other engines"),
    ],
)
def test_what_decides(start, options, said):
    start().ask(TEXT)
    engine = start(**options)
    assert engine.hit(TEXT) == 0
    assert said in engine.log()
    assert "secret" not in repr(engine.identity)


def test_other_weights_at_the_same_path(start, models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    start(folder).ask(TEXT)
    shutil.copy(models(seed=1) / "model.safetensors", folder)
    assert start(folder).hit(TEXT) == 0


def test_weights_that_change_while_the_engine_starts(start, models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")

    def touch_after_reading():
        from sglang.srt.managers.scheduler import Scheduler

        from telpher.connector.hooks import intercept

        intercept(Scheduler, "init_model_worker", lambda read, own: (read(own), (folder / "model.safetensors").touch()))

    start(folder, prepare=touch_after_reading).ask(TEXT)
    assert start(folder).hit(TEXT) == 0
