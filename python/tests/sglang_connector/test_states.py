"""Recurrent layers, whose state SGLang keeps where a prefill's last whole chunk ends, and at every 256th token."""

import pytest

from .engine import prompt, request
from .test_failures import lose_next_load


@pytest.mark.parametrize("options", [{}, {"page_size": 64, "tp_size": 2}])
def test_hits(start, models, options):
    engine = start(models("recurrent"), max_mamba_cache_size=24, chunked_prefill_size=128, **options)
    text = prompt(220)
    chat = text + engine.ask(text, 50).tokens
    from_tree = engine.ask([*text, 3])
    engine.flush()
    assert engine.ask([*text, 3]).check(from_tree) == from_tree.cached == 192
    for shared, hit in (100, 0), (150, 128), (270, 256):
        engine.flush()
        assert engine.hit(chat[:shared] + prompt(10, shared)) == hit
    engine.flush()
    engine.send(*[request([*text, 3])] * 3)
    assert [answer.check(from_tree) for answer in engine.answers()] == [192] * 3
    engine.flush()
    engine.inside(lose_next_load)
    assert engine.hit([*text, 3]) == 0


def test_more_hits_than_there_are_states(start, models):
    engine = start(models("recurrent"), max_mamba_cache_size=24, chunked_prefill_size=128)
    texts = [prompt(70, seed) for seed in range(30)]
    for text in texts:
        engine.ask(text, 1)
    engine.flush()
    engine.send(*[request(text, 1) for text in texts])
    assert [answer.cached for answer in engine.answers()] == [64] * len(texts)


def test_states_that_end_anywhere_are_refused(start, models):
    with pytest.raises(RuntimeError, match="without --mamba-radix-cache-strategy extra_buffer"):
        start(
            models("recurrent"),
            max_mamba_cache_size=24,
            mamba_radix_cache_strategy="no_buffer",
            disable_overlap_schedule=True,
        )
