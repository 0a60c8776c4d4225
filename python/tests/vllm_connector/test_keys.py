"""Whatever changes the bytes makes every lookup miss, and nothing else does."""

import os
import shutil

import pytest
import torch
from servers import stats
from vllm.config import ECTransferConfig, WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.utils import _apply_dp_identity_suffix
from vllm.v1.request import Request

from telpher.vllm._keys import KeySpace
from telpher.vllm._media import is_named_by_client

from .engine import make_config, prompt
from .layers import FULL, SHORT_WINDOW


def overwrite(path, data):
    """Keeps the file's size, inode and time of modification."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def adapter(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 8}')
    (folder / "adapter_model.safetensors").write_bytes(b"first")
    return folder


def ask_with(engine, adapter, held, number=1, seed=0):
    """held stands for the weights that the workers have, whatever the files say by now."""
    return engine.ask(prompt(200, seed), lora_request=LoRARequest("sql", number, str(adapter)), flavour=held)


@pytest.mark.parametrize(
    "change",
    [
        {"layout": "LBNHC"},
        {"dtype": "float16"},
        {"tensor_parallel_size": 2},
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}},
        {"layers": (FULL, SHORT_WINDOW)},
        {"settings": {"chunk_tokens": 32}},
        {"settings": {"weights": "step 2"}},
    ],
    ids=str,
)
def test_another_engine_misses(start, change):
    start().ask(prompt(200))
    assert start(**change).ask(prompt(200)) == 0


def test_a_batch_invariant_engine_takes_no_chunk_of_an_ordinary_one(start, monkeypatch):
    start().ask(prompt(200))
    engine = start(adjust=lambda _: monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1"))
    assert engine.ask(prompt(200)) == 0


def test_new_weights_under_the_same_path(start, model):
    start().ask(prompt(200))
    overwrite(model / "pytorch_model.bin", b"other weights")
    assert start().ask(prompt(200)) == 0
    overwrite(model / "pytorch_model.bin", b"first weights")
    assert start().ask(prompt(200)) == 192


def test_weights_that_change_while_the_engine_starts(start, model):
    def replace(config):
        config.instance_id = str((model / "pytorch_model.bin").stat().st_ctime_ns)

    start(adjust=replace).ask(prompt(200))
    assert start().ask(prompt(200)) == 0


def test_an_engine_that_ray_has_named(start):
    start().ask(prompt(200))
    assert start(adjust=lambda config: _apply_dp_identity_suffix(config, 1)).ask(prompt(200)) == 192


def test_shards_in_another_folder_count(start, model):
    (model / "shards").mkdir()
    (model / "shards/1.bin").write_bytes(b"1")
    (model / "pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "shards/1.bin"}}')
    start().ask(prompt(200))
    overwrite(model / "shards/1.bin", b"2")
    assert start().ask(prompt(200)) == 0


def test_a_new_lora_under_the_same_name_after_a_restart(start, adapter):
    ask_with(start(enable_lora=True), adapter, "first")
    assert start(enable_lora=True).ask(prompt(200)) == 0
    assert ask_with(start(enable_lora=True), adapter, "first", number=2) == 192
    overwrite(adapter / "adapter_model.safetensors", b"other")
    assert ask_with(start(enable_lora=True), adapter, "other") == 0


def test_a_new_lora_under_the_same_name_in_a_running_engine(start, adapter):
    engine = start(enable_lora=True, enable_prefix_caching=False)
    ask_with(engine, adapter, "first")
    assert ask_with(engine, adapter, "first") == 192
    overwrite(adapter / "adapter_model.safetensors", b"other")
    assert ask_with(engine, adapter, "other", number=2) == 0


def test_a_lora_that_workers_read_before_its_files_changed(start, adapter):
    engine = start(enable_lora=True)
    overwrite(adapter / "adapter_model.safetensors", b"other")
    ask_with(engine, adapter, "first")
    assert ask_with(start(enable_lora=True), adapter, "other") == 0


def test_a_lora_id_that_is_given_another_path(start, adapter):
    other = shutil.copytree(adapter, adapter.with_name("other"))
    overwrite(other / "adapter_model.safetensors", b"other")
    engine = start(enable_lora=True)
    ask_with(engine, adapter, "first")
    # Workers keep the weights that they have under the id, and vLLM's own cache then serves those blocks to a new id.
    ask_with(engine, other, "first")
    ask_with(engine, other, "first", number=2)
    assert ask_with(start(enable_lora=True), other, "other") == 0


def test_a_lora_that_is_added_while_the_engine_runs(start, adapter):
    engine = start(enable_lora=True, enable_prefix_caching=False)
    added = shutil.copytree(adapter, adapter.with_name("added"))
    assert [ask_with(engine, added, "first") for _ in range(2)] == [0, 192]


def test_a_lora_whose_files_are_gone_is_served_uncached(start, server, adapter):
    shutil.rmtree(adapter)
    assert ask_with(start(enable_lora=True), adapter, "first") == 0
    assert stats(server.socket).chunks == 0


def test_cache_salt(start):
    start().ask(prompt(200), cache_salt="ann")
    assert [start().ask(prompt(200), cache_salt=salt) for salt in (None, "bob", "ann")] == [0, 0, 192]


def test_prompt_embeddings(start):
    first = torch.rand(200, 8)
    other = first.clone()
    other[130, 0] += 1
    engine = start(enable_prefix_caching=False)
    assert [engine.ask(None, prompt_embeds=embeds) for embeds in (first, first, other)] == [0, 192, 128]


def test_media(model):
    def keys(identifier, offset=70, **options):
        image = MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset, 20))
        request = Request("0", [1] * 200, SamplingParams(), None, mm_features=[image])
        if chain := KeySpace(make_config(model, {}, **options), 64).start(request):
            chain.extend()
        return chain and chain.keys

    cat = keys("cat")
    assert keys("cat") == cat
    for other in keys("dog"), keys("cat", offset=71):
        assert [a == b for a, b in zip(cat, other, strict=True)] == [True, False, False]
    assert keys("request-0-image-0", enable_prefix_caching=False) is None


@pytest.mark.parametrize("doubt", [None, "uuid", "rendered elsewhere", "another encoder", "new weights"])
def test_media_that_only_the_encoder_cache_vouches_for(model, doubt):
    config = make_config(model, {})
    if doubt == "another encoder":
        config.ec_transfer_config = ECTransferConfig(ec_connector="ECExampleConnector", ec_role="ec_consumer")
    name = "uuid:cat" if doubt == "uuid" else "content:cat"
    image = MultiModalFeatureSpec(None, "image", name, PlaceholderRange(70, 20), name, doubt == "rendered elsewhere")
    space = KeySpace(config, 64)
    if doubt == "new weights":
        space.renew()

    def keys():
        chain = space.start(Request("0", [1] * 200, SamplingParams(), None, mm_features=[image]))
        chain.extend()
        return chain.keys

    first = keys()
    assert keys() == first
    space.renew_media()
    assert [a == b for a, b in zip(first, keys(), strict=True)] == [True, not doubt, not doubt]


@pytest.mark.parametrize(("first", "is_private"), [("uuid:cat", True), ("content:cat", False)])
def test_a_name_that_a_model_hashes_again(first, is_private):
    name = MultiModalHasher.hash_kwargs("sha256", mm_hash=first, cropping=True)
    assert is_named_by_client(MultiModalFeatureSpec(None, "image", name, PlaceholderRange(0, 1), name)) == is_private


def test_an_adapter_that_a_worker_got_as_tensors(start, adapter):
    class FromTensors(LoRARequest):
        pass

    ask_with(start(enable_lora=True), adapter, "first")
    engine = start(enable_lora=True)
    engine.ranks[0].model_runner.lora_manager._load_adapter(FromTensors("sql", 1, str(adapter)))
    assert ask_with(engine, adapter, "trained") == 0


def test_keys_do_not_depend_on_vllms_hash_seed(start, monkeypatch):
    start().ask(prompt(200))
    engine = start()
    monkeypatch.setattr(kv_cache_utils, "NONE_HASH", os.urandom(32))
    assert engine.ask(prompt(200)) == 192


def test_a_streaming_session_is_not_cached(start, server):
    engine = start()
    request = engine.add(prompt(200), resumable=True)
    engine.run_until(lambda: request.num_output_tokens)
    assert not engine.scheduler.connector.has_pending_push_work()
    assert stats(server.socket).chunks == 0


def test_a_reset_leaves_siblings_alone(start):
    engine, sibling = start(), start()
    engine.ask(prompt(200))
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.weights = b"trained"
    assert engine.ask(prompt(300)) == 0
    assert engine.scheduler.reset_prefix_cache()
    assert engine.ask(prompt(300)) == 288
    assert sibling.ask(prompt(300)) == 192


def test_a_request_that_runs_through_a_reset_stores_no_more(start, server):
    engine = start()
    request = engine.add(prompt(60), 80)
    engine.run_until(lambda: request.num_output_tokens)
    engine.scheduler.reset_connector_cache()
    engine.drain()
    assert stats(server.socket).chunks == 0


def test_an_engine_that_is_being_trained_shares_nothing(start):
    def train(config):
        config.weight_transfer_config = WeightTransferConfig()

    start(adjust=train).ask(prompt(200))
    assert start().ask(prompt(200)) == 0


def test_an_adapter_hits_under_another_name_and_path(start, adapter, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "copy")
    assert ask_with(start(enable_lora=True), adapter, "first") == 0
    engine = start(enable_lora=True)
    assert engine.ask(prompt(200), lora_request=LoRARequest("other", 2, str(copy)), flavour="first") == 192
    assert engine.ask(prompt(200)) == 0
