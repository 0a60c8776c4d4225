"""Pipeline stages, decode context parallelism and several hosts, around the stand-in model."""

import time
from copy import copy
from pathlib import Path

import pytest
from servers import stats
from support import eventually
from vllm.lora.request import LoRARequest

from .engine import prompt, transfer_config
from .layers import FULL, LATENT, MAMBA, SHORT_WINDOW
from .rank import Rank
from .rows import as_rows

STAGES = {"pipeline_parallel_size": 2}
RANKS = {"tensor_parallel_size": 2}


def context_ranks(count):
    """vLLM would ask whether the CPU's back end can do it."""
    return {"adjust": lambda config: setattr(config.parallel_config, "decode_context_parallel_size", count)}


def placed(*servers, make_rank=Rank):
    """Gives each worker a server."""

    def place(config, cache, number, kernel_block):
        config = copy(config)
        settings = config.kv_transfer_config.kv_connector_extra_config | {"server": str(servers[number].socket)}
        config.kv_transfer_config = transfer_config(settings)
        return make_rank(config, cache, number, kernel_block)

    return {"make_rank": place}


@pytest.mark.parametrize(
    "layers",
    [(FULL, FULL, FULL), (LATENT, LATENT), (SHORT_WINDOW, FULL), (FULL, MAMBA, FULL, FULL)],
    ids=["full", "latent", "a group in each", "a stage without states"],
)
def test_stages(start, layers):
    options = {"layers": layers, "overlap": True, "max_num_batched_tokens": 64} | STAGES | RANKS
    assert start(**options).ask(prompt(200), 5) == 0
    engine = start(**options)
    assert engine.ask(prompt(200), 5) == 192
    assert engine.counts["failed_loads"] == 0


def test_stages_and_ranks_hit_each_others_chunks(start):
    layers = (SHORT_WINDOW, FULL, FULL, FULL)
    stages, ranks = start(**STAGES | as_rows(layers=layers)), start(**as_rows(2, layers=layers))
    assert stages.ask(prompt(200)) == ranks.ask(prompt(200, seed=1)) == 0
    assert ranks.ask(prompt(200)) == stages.ask(prompt(200, seed=1)) == 192


@pytest.mark.parametrize("worker", [0, 3])
def test_every_worker_of_every_stage_vouches_for_its_weights(start, worker):
    engine = start(**STAGES | RANKS)
    engine.ask(prompt(200))
    assert engine.scheduler.reset_prefix_cache()
    engine.train(worker)
    assert engine.ask(prompt(200, seed=1)) == engine.ask(prompt(200)) == 0
    assert start(**STAGES | RANKS).ask(prompt(200, seed=1)) == 0


def test_nothing_is_stored_of_a_step_that_never_left_the_pipeline(start, server):
    engine = start(**STAGES)
    engine.add(prompt(200))
    engine.step()
    engine.lose_outputs()
    engine.ask(prompt(10))
    assert stats(server.socket).chunks == 0


@pytest.mark.parametrize("steps", [1, 3])
def test_a_reset_with_steps_in_the_pipeline(start, steps):
    start(**STAGES).ask(prompt(130))
    engine = start(max_num_batched_tokens=64, overlap=True, **STAGES)
    requests = [engine.add(prompt(300, seed), 3) for seed in range(2)]
    for _ in range(steps):
        engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert [request.num_output_tokens for request in requests] == [3, 3]
    assert start(**STAGES).ask(prompt(300, seed=1)) >= 256


@pytest.mark.parametrize(("layer", "ranks"), [(FULL, 2), (LATENT, 2), (LATENT, 4)], ids=["full", "latent", "replicas"])
def test_context_parallelism(start, layer, ranks):
    options = {"layers": (layer, layer), "tensor_parallel_size": ranks}
    start(**options | context_ranks(2)).ask(prompt(200))
    engine = start(**options | context_ranks(2))
    # A block has 32 tokens.
    assert engine.ask(prompt(192), 40) == 160
    assert engine.counts["failed_loads"] == 0
    assert start(**options).ask(prompt(200)) == 0, "its pages have other tokens"


def test_a_chunk_is_whole_blocks_of_all_context_ranks(start):
    with pytest.raises(ValueError, match="48 tokens are no multiple of the blocks of 32"):
        start(settings={"chunk_tokens": 48}, **RANKS | context_ranks(2))


SHAPES = {
    "ranks": ((0, 1), RANKS),
    "latent ranks": ((0, 1), RANKS | {"layers": (LATENT, LATENT)}),
    "stages": ((0, 0, 1, 1), STAGES | RANKS),
    "uneven": ((0, 1, 1, 1), {"tensor_parallel_size": 4}),
    "a window here": ((0, 1), STAGES | {"layers": (SHORT_WINDOW, FULL)}),
    "a window there": ((0, 1), STAGES | {"layers": (FULL, SHORT_WINDOW)}),
    "rows, with a group on each": ((0, 1), STAGES | as_rows(layers=(FULL, SHORT_WINDOW))),
    "rows, with replicas on both": ((0, 1, 1, 1), as_rows(4, heads=2)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_host_that_has_lost_its_share_gets_it_again(start, server, other_server, shape):
    hosts, options = SHAPES[shape]
    options = options | placed(
        *[(server, other_server)[host] for host in hosts], make_rank=options.get("make_rank", Rank)
    )
    start(**options).ask(prompt(200))
    assert start(**options).ask(prompt(200)) == 192
    other_server.lose_all()
    engine = start(**options)
    assert engine.ask(prompt(200)) == 0
    assert engine.counts["failed_loads"] == 1
    assert start(**options).ask(prompt(200)) == 192


@pytest.mark.parametrize("harm", ["kill", "pause"])
def test_a_host_whose_server_is_down_or_stuck(start, server, other_server, monkeypatch, harm):
    engine = start(**RANKS | placed(server, other_server))
    engine.ask(prompt(200))
    assert engine.scheduler.reset_prefix_cache()
    monkeypatch.setattr("telpher.connector.pulse._STUCK_SECONDS", 0.5)
    getattr(other_server, harm)()
    began = time.monotonic()
    assert engine.ask(prompt(200)) == 0
    assert time.monotonic() - began < 25, "it has waited for the library to give a job up"
    assert engine.counts["failed_loads"] == 1
    other_server.lose_all()
    eventually(lambda: engine.scheduler.reset_prefix_cache() and engine.ask(prompt(200)) == 192)


def test_opaque_shares_of_other_ranks_are_not_mistaken(start, server, other_server):
    options = {"layers": (FULL, MAMBA), "tensor_parallel_size": 4}
    start(**options | placed(server, server, other_server, other_server)).ask(prompt(200))
    assert start(**options | placed(server, other_server, server, other_server)).ask(prompt(200)) == 0


def test_a_setting_that_only_one_worker_has(start, monkeypatch):
    def make_rank(config, cache, number, kernel_block):
        if number:
            monkeypatch.setenv("VLLM_UNHEARD_OF", "1")
        return Rank(config, cache, number, kernel_block)

    plain = start(**RANKS).identity
    assert plain != start(make_rank=make_rank, **RANKS).identity != start(**RANKS).identity


def test_a_scheduler_needs_a_worker_on_its_host(start, other_server):
    with pytest.raises(ValueError, match="scheduler on a host without any of its engine's workers, since"):
        start(**placed(other_server))


@pytest.mark.parametrize("is_same", [True, False])
def test_each_host_has_its_own_copy_of_an_adapter(start, server, other_server, tmp_path, is_same):
    def write(folder, weights):
        folder.mkdir()
        (folder / "adapter_model.bin").write_bytes(weights)

    here, there = tmp_path / "adapter", tmp_path / "copy"
    write(here, b"weights")
    write(there, b"weights" if is_same else b"others")
    engine = start(enable_prefix_caching=False, **RANKS | placed(server, other_server))
    adapter = LoRARequest("adapter", 1, str(here))
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setattr(Path, "expanduser", lambda path: there if path == here else path)
        engine.ranks[1].model_runner.lora_manager._load_adapter(adapter)
    assert [engine.ask(prompt(200), lora_request=adapter) for _ in range(2)] == [0, 192 * is_same]
