"""The fingerprint covers the weights wherever a model reads them."""

import shutil
from pathlib import Path

import pytest
import torch
import vllm
from vllm.config import LoadConfig, SpeculativeConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from telpher.vllm._sources import DERIVED_TENSORS, SUBFOLDER_READERS

from .engine import prompt
from .rank import Rank

Source = DefaultModelLoader.Source


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def rank_with(inner=None, **attributes):
    """Returns a kind of Rank whose model has these attributes, and holds a module."""

    class Special(Rank):
        def make_model(self, config):
            model = super().make_model(config)
            vars(model).update(attributes)
            model.add_module("inner", inner)
            return model

    return Special


def assert_follows(start, path, **options):
    hits = []
    for data in b"first", b"first", b"other", b"first":
        write(path, data)
        hits.append(start(**options).ask(prompt(200)))
    assert hits == [0, 192, 0, 192]


@pytest.fixture
def hub(tmp_path):
    """Returns a function that puts a commit of "org/tower" in a Hugging Face cache, and moves the branch to it."""

    def publish(commit, data):
        repository = tmp_path / "hub/models--org--tower"
        write(repository / "snapshots" / (commit * 40) / "model.safetensors", data)
        write(repository / "refs/main", commit.encode() * 40)

    return publish


def test_a_second_folder(start, tmp_path):
    rank = rank_with(secondary_weights=[Source(str(tmp_path / "tower"), None)])
    assert_follows(start, tmp_path / "tower/model.safetensors", make_rank=rank)


@pytest.mark.parametrize("name", ["model.safetensors", "preprocessor_config.json"])
def test_a_subfolder(start, model, name):
    write(model / "whisper/model.safetensors", b"tower")
    rank = rank_with(secondary_weights=[Source(str(model), None, subfolder="whisper")])
    assert_follows(start, model / "whisper" / name, make_rank=rank)


def test_patterns_that_reach_into_subfolders(start, model):
    rank = rank_with(allow_patterns_overrides=["[tv]*er/*.safetensors"])
    assert_follows(start, model / "transformer/1.safetensors", make_rank=rank)


def test_a_subfolder_that_a_module_reads_by_itself(start, model):
    rank = rank_with(type("MimoAudioEncoder", (torch.nn.Module,), {})())
    assert_follows(start, model / "audio_tokenizer/model.safetensors", make_rank=rank)


def test_a_table_that_is_made_from_the_tokenizer(start):
    def ask(table):
        module = type("NgramHashState", (torch.nn.Module,), {"token_map": torch.tensor(table)})()
        return start(make_rank=rank_with(module)).ask(prompt(200))

    assert [ask([0, 1, 1]), ask([0, 1, 1]), ask([0, 0, 1])] == [0, 192, 0]


def test_vllm_still_has_the_modules_that_read_by_themselves():
    root = Path(vllm.__file__).parent
    texts = [path.read_text() for folder in ("models", "model_executor") for path in (root / folder).rglob("*.py")]
    for kind, what in (SUBFOLDER_READERS | DERIVED_TENSORS).items():
        assert any(f"class {kind}(" in text and f'"{what.removesuffix("/*")}"' in text for text in texts), kind


def test_a_second_repository(start, hub, tmp_path):
    def ask(meanwhile=None):
        rank = rank_with(secondary_weights=[Source("org/tower", None)])
        return start(make_rank=rank, download_dir=str(tmp_path / "hub"), adjust=meanwhile).ask(prompt(200))

    # The first engine downloads it.
    assert [ask(lambda _: hub("a", b"first")), ask()] == [0, 192]
    hub("b", b"other")
    assert [ask(), ask()] == [0, 192]
    # The workers may have read either commit.
    assert ask(lambda _: hub("a", b"first")) == 0
    assert ask() == 192


def test_second_weights_in_doubt_share_nothing(start, tmp_path):
    def ask(meanwhile=None, **settings):
        rank = rank_with(secondary_weights=[Source(str(tmp_path / "tower"), None)])
        return start(make_rank=rank, adjust=meanwhile, settings=settings).ask(prompt(200))

    write(tmp_path / "tower/model.safetensors", b"first")
    assert [ask(), ask(lambda _: write(tmp_path / "tower/model.safetensors", b"first"))] == [0, 0]
    shutil.rmtree(tmp_path / "tower")
    assert [ask(), ask()] == [0, 0]
    assert [ask(weights="step 1"), ask(weights="step 1")] == [0, 192]


def test_sources_within_the_usual_files_change_nothing(start, model):
    write(model / "head.safetensors", b"head")
    start().ask(prompt(200))
    head = Source(str(model), None, allow_patterns_overrides=["head.safetensors"])
    rank = rank_with(secondary_weights=[head], allow_patterns_overrides=["*.bin"])
    assert start(make_rank=rank).ask(prompt(200)) == 192


@pytest.mark.parametrize("name", ["preprocessor_config.json", "hf_quant_config.json", "quantize_config.json"])
def test_files_beside_the_weights(start, model, name):
    def ask(data):
        # vLLM itself must not parse it.
        engine = start(adjust=lambda config: rewrite(config, data))
        (model / name).unlink()
        return engine.ask(prompt(200))

    def rewrite(config, data):
        write(model / name, data)
        config.instance_id = str(max(model.stat().st_ctime_ns, (model / name).stat().st_ctime_ns) + 1)

    assert [ask(b"first"), ask(b"first"), ask(b"other")] == [0, 192, 0]


def test_a_loader_decides_only_if_it_has_a_choice(start, model):
    def ask(load_format, **options):
        return start(load_format=load_format, **options).ask(prompt(200))

    write(model / "training_args.bin", b"no weights")
    write(model / "optimizer.pt", b"no weights")
    assert [ask("auto"), ask("hf")] == [0, 192]
    write(model / "older.pt", b"other weights")
    assert [ask("auto"), ask("pt"), ask("pt")] == [0, 0, 192]
    patterns = "a-{rank}-{part}.safetensors", "b-{rank}-{part}.safetensors"
    assert [ask("sharded_state", model_loader_extra_config={"pattern": pattern}) for pattern in patterns] == [0, 0]


def test_a_draft_with_a_loader_of_its_own(start, model):
    def add_draft(config):
        config.speculative_config = SpeculativeConfig(
            method="draft_model",
            model=str(model),
            num_speculative_tokens=2,
            draft_load_config=LoadConfig(load_format="dummy"),
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )

    with pytest.raises(ValueError, match="the 'dummy' loader"):
        start(adjust=add_draft)
