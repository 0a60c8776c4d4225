"""What only a GPU has: streams, CUDA graphs and its attention back ends. The other tests run there too."""

import pytest
import torch

from telpher.connector.hooks import intercept

from .engine import ON_GPU, prompt, request

pytestmark = pytest.mark.skipif(not ON_GPU, reason="TELPHER_REQUIRE does not name cuda")


def delay_loads(scheduler):
    """Each load starts long after its step has been launched, so a layer that does not wait reads old bytes."""
    late = torch.cuda.Stream()

    def load(load, chunks, **options):
        late.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(late):
            torch.cuda._sleep(10**8)
            return load(chunks, **options)

    intercept(scheduler.telpher._link.worker, "load", load)


def delay_steps(scheduler):
    """The GPU lags behind the scheduler, so a store that does not wait reads pages before they are written."""

    def forward(forward, *arguments, **named):
        torch.cuda._sleep(10**8)
        return forward(*arguments, **named)

    intercept(scheduler.tp_worker.model_runner, "forward", forward)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"disable_overlap_schedule": True},
        {"cuda_graph_backend_prefill": "full"},
        {"disable_cuda_graph": True, "attention_backend": "triton", "page_size": 64},
        {"kv_cache_dtype": "fp8_e4m3"},
    ],
    ids=str,
)
def test_slow_loads_and_slow_steps(start, options):
    engine = start(chunked_prefill_size=256, **options)
    engine.inside(delay_loads)
    engine.inside(delay_steps)
    for seed, way in enumerate(["within", "before"]):
        engine.force(way)
        text = prompt(1024, seed)
        engine.ask([*text, 3])
        from_tree = engine.ask([*text, 2])
        engine.flush()
        assert engine.ask([*text, 2]) == from_tree
    assert (engine.counts["loads"], engine.counts["loads_within_step"], engine.counts["failed_loads"]) == (2, 1, 0)


@pytest.mark.parametrize("way", ["within", "before"])
def test_slots_that_a_step_under_way_still_writes_to(start, way):
    """With deterministic inference, each answer is that of the request alone, after as many tokens from the tree."""
    engine = start(enable_deterministic_inference=True, max_total_tokens=1024)
    engine.force(way)
    crowd, from_tree = [], []
    for user in range(12):
        text = prompt(194 + user, user)
        engine.ask([*text[:192], 3], 1)
        from_tree.append(engine.ask(text, 2 + user))
        crowd.append(request(text, 2 + user))
    engine.flush()
    engine.inside(delay_steps)
    engine.send(*crowd)
    assert engine.answers() == from_tree
    assert engine.counts["loads"] >= 12
