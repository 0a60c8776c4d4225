"""In a real vLLM, what one number of ranks has stored gives another the answers that it would have computed."""

from .real import random_prompt, save_model


def swap_heads(worker):
    layers = worker.compilation_config.static_forward_context.values()
    [*_, cache] = [layer.kv_cache for layer in layers if hasattr(layer, "kv_cache")]
    cache.copy_(cache.flip(1))


def test_two_ranks_share_with_four_and_with_one(start_real, tmp_path):
    """Four ranks have each of the two KV heads twice."""
    model = save_model(tmp_path / "model", num_key_value_heads=2)
    first, second = random_prompt(1), random_prompt(2)
    small = {"kv_cache_memory_bytes": 16 << 20}

    engine = start_real(model, tensor_parallel_size=2, **small)
    assert engine.ask(first).cached == 0
    engine.close()

    engine = start_real(f"{model}/", tensor_parallel_size=4, max_model_len=1024, **small)
    loaded = engine.ask(first)
    assert (loaded.cached, engine.ask(second).cached) == (512, 0)
    assert loaded.equals(engine.truth(first))
    engine.close()

    engine = start_real(model, override_generation_config={"temperature": 0.5}, **small)
    for tokens in first, second:
        loaded, truth = engine.ask(tokens), engine.truth(tokens)
        assert loaded.cached == 512
        assert loaded.equals(truth)
    engine.call("collective_rpc", swap_heads)
    swapped = engine.ask(second)
    assert swapped.cached == 512
    assert not swapped.equals(truth)
