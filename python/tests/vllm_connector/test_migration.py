"""What the first release stored hits in the same engine, and then in any of the same identity."""

import shutil
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import vllm
from servers import chunk_files, chunks_by_tenant, damage, forget
from support import ROOT
from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest

import telpher
from telpher.vllm._keys import KeyChain
from telpher.vllm._migration import released_identity
from telpher.vllm._versions import release

from .engine import Engine, prompt
from .layers import FULL, MAMBA, SHORT_WINDOW
from .rank import Rank
from .rows import RowRank, as_rows


@pytest.fixture
def store_old(start):
    """Stands in for that release, whose real files the last test has."""

    def store_old(tokens, fields=None, **options):
        identities = []

        def note(*arguments):
            identities.append(released_identity(*arguments))

        with (
            mock.patch("telpher.vllm._connector.released_identity", note),
            mock.patch("telpher.vllm._connector.build_identity", side_effect=lambda *_: identities[0]),
            mock.patch.object(KeyChain, "names_adapter", True),
        ):
            start(**options).ask(tokens, **fields or {})

    return store_old


def copy_sample(name, folder):
    """A server refuses a folder that others can write to, as a checkout's may be."""
    shutil.copytree(ROOT / "api/stored" / name, folder, dirs_exist_ok=True)
    for path in folder, *folder.rglob("*"):
        path.chmod(0o700)


def identities(server):
    with telpher.Cache(server=server.socket) as cache:
        return cache.identities()


@pytest.mark.parametrize("way", ["before", "within"])
@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, SHORT_WINDOW)], ids=["full", "window"])
def test_old_chunks_hit_and_move_to_todays_identity(start, store_old, force, layers, way):
    force(way)
    store_old(prompt(200), **as_rows(2, layers=layers))
    assert start(**as_rows(1, layers=layers)).ask(prompt(100)) == 0
    engine = start(**as_rows(2, layers=layers))
    assert engine.ask(prompt(200)) == 192
    assert engine.counts["failed_loads"] == 0
    assert start(**as_rows(1, layers=layers)).ask(prompt(200)) == 192


def test_a_salts_old_chunks_move_to_its_tenant_and_do_not_undo_an_erasure(start, store_old, server):
    ann = telpher.tenant_of("ann")
    store_old(prompt(200), {"cache_salt": "ann"}, settings={"tenant": "tag:none"}, **as_rows())
    assert start(**as_rows()).ask(prompt(200), cache_salt="ann") == 192
    assert chunks_by_tenant(server.socket) == {telpher.NO_TENANT: 3, ann: 3}
    forget(server.socket, ann)
    assert start(**as_rows()).ask(prompt(200), cache_salt="ann") == 0


def test_old_recurrent_states(start, store_old):
    store_old(prompt(340), layers=(FULL, MAMBA))
    assert start(layers=(FULL, MAMBA)).ask(prompt(340)) == 336


def test_an_adapters_old_chunks(start, store_old, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_model.safetensors").write_bytes(b"first")
    copy, options = shutil.copytree(folder, tmp_path / "copy"), as_rows() | {"enable_lora": True}
    same = {"lora_request": LoRARequest("sql", 1, str(folder)), "flavour": "sql"}
    renamed = {"lora_request": LoRARequest("other", 2, str(copy)), "flavour": "sql"}
    store_old(prompt(200), same, **options)
    assert [start(**options).ask(prompt(200), **fields) for fields in ({}, same, renamed)] == [0, 192, 192]


def test_an_engine_with_a_setting_that_the_release_overlooked(start, store_old, monkeypatch):
    store_old(prompt(200), **as_rows())
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    assert start(**as_rows()).ask(prompt(200)) == 0


def test_experts_that_were_quantised_in_other_parts(start, store_old, monkeypatch):
    def quantise(config, is_expert_parallel=False):
        config.model_config.quantization = "fp8_per_tensor"
        config.parallel_config.enable_expert_parallel = is_expert_parallel

    monkeypatch.setattr(ModelConfig, "is_moe", True)
    store_old(prompt(200), adjust=quantise, **as_rows(2))
    assert start(adjust=partial(quantise, is_expert_parallel=True), **as_rows(2)).ask(prompt(200)) == 0
    assert start(adjust=quantise, **as_rows(2)).ask(prompt(200)) == 192


def test_a_damaged_old_chunk_is_recomputed(start, store_old, server):
    store_old(prompt(130), **as_rows())
    server.stop()
    for path in chunk_files(server.folder):
        damage(path)
    server.start()
    engine = start(**as_rows())
    assert (engine.ask(prompt(130)), engine.counts["failed_loads"]) == (0, 1)
    assert start(**as_rows(2)).ask(prompt(130)) == 128


def test_old_chunks_that_only_a_shared_directory_has(start, store_old, server, tmp_path, monkeypatch):
    def restart():
        server.stop()
        server.start("--ram=64MiB", f"--shared-dir={tmp_path / 'shared'}", "--shared-capacity=1GiB")

    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    restart()
    store_old(prompt(200), **as_rows())
    restart()
    assert start(**as_rows()).ask(prompt(200)) == 192


def test_a_cache_with_nothing_old_is_asked_nothing_more(start, server):
    start(**as_rows()).ask(prompt(200))
    with mock.patch("telpher.vllm._migration._Unobtrusive") as view:
        assert start(**as_rows()).ask(prompt(300)) == 192
    assert (view.call_count, len(identities(server))) == (0, 1)


@pytest.mark.skipif(release() != "0.35.0", reason="vLLM's version is in the identity")
def test_files_that_the_release_wrote_for_two_ranks(model, server, tmp_path, monkeypatch):
    """It ran in this Engine, as it then was. Its identity has the paths, so they are relative."""

    class RankOfThen(RowRank):
        _page = Rank._page

    def ask():
        settings = {"server": str(server.socket), "chunk_tokens": 32, "prefill_tokens_per_second": 1}
        engine = Engine("model", settings, tensor_parallel_size=2, enable_lora=True, make_rank=RankOfThen)
        with closing(engine):
            adapter = LoRARequest("sql", 1, "adapter")
            return [engine.ask(prompt(70)), engine.ask(prompt(70), lora_request=adapter, flavour="sql")]

    server.stop()
    copy_sample("vllm-ranks-1", server.folder)
    old_files = chunk_files(server.folder)
    server.start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("telpher.vllm._identity.hardware", lambda _: "x86_64 AVX512 amx=False")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(b"first")
    assert ask() == [64, 64]
    server.stop()
    for path in old_files:
        path.unlink()
    server.start()
    assert ask() == [64, 64]
