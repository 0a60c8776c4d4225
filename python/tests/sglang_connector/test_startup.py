"""Refusals, the server that the linker starts, and the names that it relies on."""

from types import SimpleNamespace

import pytest
import record
from servers import started_socket, stats
from support import eventually

from telpher import UnavailableError
from telpher.sglang import _versions
from telpher.sglang._factors import VERDICTS, verdict_of
from telpher.sglang._keys import KeySpace
from telpher.sglang._support import check_engine

from .engine import prompt


@pytest.fixture(scope="module")
def plain():
    from sglang.srt.server_args import ServerArgs

    return ServerArgs(model_path="dummy", device="cpu").resolved_dict()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"device": "xpu"}, "xpu devices"),
        ({"pp_size": 2}, "pipeline parallelism"),
        ({"dcp_size": 2}, "context parallelism"),
        ({"attn_dp_size": 2}, "data-parallel attention"),
        ({"speculative_algorithm": "EAGLE"}, "speculative decoding"),
        ({"disaggregation_mode": "decode"}, "disaggregation"),
        ({"dllm_algorithm": "LowConfidence"}, "depends on later tokens"),
        ({"enable_return_routed_experts": True}, "routed experts"),
        ({"enable_unified_memory": True}, "move pages"),
        ({"enable_linear_replayssm": True}, "outside the pages"),
        ({"enable_eplb": True}, "cannot tell from changes"),
    ],
)
def test_refused_arguments(plain, arguments, cause):
    model = SimpleNamespace(is_encoder_decoder=False)
    check_engine(plain, model)
    with pytest.raises(ValueError, match=cause):
        check_engine(plain | arguments, model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"settings": {"rum": "1GiB"}}, "no setting 'rum'"),
        ({"settings": {"chunk_tokens": 100}, "page_size": 16}, "100 tokens are no multiple of the blocks of 16"),
        ({"load_format": "dummy"}, "the 'dummy' loader. Set its 'weights'"),
    ],
)
def test_an_engine_does_not_start(start, options, cause):
    with pytest.raises(RuntimeError, match=cause):
        start(**options)


@pytest.mark.parametrize(("version", "works"), [("0.5.23.post1+cpu", True), ("0.5.230", False), ("1.0.1", False)])
def test_releases(monkeypatch, version, works):
    monkeypatch.setattr("sglang.__version__", version)
    if works:
        _versions.check_release()
    else:
        with pytest.raises(ImportError, match=f"does not work with SGLang {version}. Use SGLang 0.5.23"):
            _versions.check_release()


def test_the_started_server_outlives_its_engine(start, cache_dir):
    settings = {"server": None, "dir": str(cache_dir), "ram": "32MiB"}
    first = start(settings=settings)
    first.ask(prompt(200))
    first.call(lambda engine: engine.shutdown())
    first.close()
    assert start(settings=settings).hit(prompt(200)) == 192
    assert stats(started_socket(cache_dir)).ram_hits == 3


def plug_in_as_on_a_gpu():
    """The server may grow by 32 MiB."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.plugins.hook_registry import HookRegistry

    from telpher import _sglang_plugin
    from telpher.connector import reserve as sizes
    from telpher.connector.hooks import intercept
    from telpher.sglang import _reserve

    def reserve(reserve, scheduler, config):
        worker = scheduler.tp_worker
        device, worker.device = worker.device, worker.device.replace("cpu", "meta")
        reserve(scheduler, config)
        worker.device = device

    def size_pools(size, scheduler):
        scheduler.kept_bytes = scheduler.telpher_reserve.numel()
        size(scheduler)

    sizes._GROWTH_BYTES = 32 << 20
    intercept(_reserve, "reserve", reserve)
    intercept(Scheduler, "init_target_memory_pool", size_pools)
    # The checkout need not be installed.
    _sglang_plugin.register()
    HookRegistry.apply_hooks()


def test_memory_is_kept_from_the_pools_until_the_linker_needs_it(start, server):
    engine = start(prepare=plug_in_as_on_a_gpu)
    kept, is_held = engine.inside(lambda own: (own.kept_bytes, hasattr(own, "telpher_reserve")))
    assert (kept, is_held) == (258 << 20, False)

    def is_refused(scheduler):
        try:
            scheduler.telpher._link.cache.stats()
        except UnavailableError as error:
            return "room for 96 MiB" in str(error)

    server.stop()
    server.start("--ram=128MiB")
    eventually(lambda: engine.inside(is_refused))
    assert engine.hit(prompt(200)) == 0


def test_every_listed_argument_is_sglangs(plain):
    from fnmatch import filter as matching

    names = [f"ServerArgs.{name}" for name in plain]
    assert [listed for listed in VERDICTS if listed.startswith("ServerArgs.") and not matching(names, listed)] == []
    assert verdict_of("ServerArgs.debug_tensor_dump_input_file").value == "private", "a name goes before a pattern"


def test_record_of_chunk_keys():
    """Stored chunks are found only for as long as a prompt gives the same keys."""
    from array import array

    from telpher.connector.lockstep import ALONE
    from telpher.sglang._adapters import Adapters

    nothing = ("multimodal_inputs", "session", "input_embeds", "positional_embed_overrides", "token_type_ids")
    plain = dict.fromkeys((*nothing, "extra_key", "cache_salt", "lora_id"))
    plain |= {"origin_input_ids": array("q", range(1000, 1100)), "output_ids": array("q", range(1100, 1130))}
    lines = []
    for name, fields in {"plain": {}, "salted": {"cache_salt": "salt"}, "extra key": {"extra_key": "salt"}}.items():
        chain = KeySpace(64, Adapters(None, ALONE), ALONE).start(SimpleNamespace(**plain | fields))
        chain.extend()
        lines += [f"tokens 1000 to 1129, {name}: chunk {i} of 64 is {key.hex()}" for i, key in enumerate(chain.keys)]
    record.check("sglang-keys.txt", lines)
