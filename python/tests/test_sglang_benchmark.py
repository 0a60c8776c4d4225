"""The SGLang benchmark, on a real engine with a tiny model."""

import re

from support import run_python

ON_A_CPU = {"SGLANG_USE_CPU_ENGINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
BENCHMARK = """
    import functools, multiprocessing, patience, runpy
    sys.path.append(str(ROOT / "python/benchmarks"))
    import llama, sglang.srt.models.registry, sglang_contender, workloads

    # Importing is most of what an engine's start takes.
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: fork
    multiprocessing.set_start_method = lambda method, force: None
    llama.FULL.update(llama.QUICK, vocab_size=30000)
    workloads._REST_SECONDS = 0.2
    # The tiny model recomputes faster than a busy machine may load.
    sglang_contender.connector = functools.partial(sglang_contender.connector, prefill_tokens_per_second=1)
    patience.set_deadlines(*patience.SGLANG)
    runpy.run_module("sglang_ttft", run_name="__main__")
"""


def test_hits_are_exact_and_every_engine_has_its_figures(need):
    need("sglang")
    arguments = "--tokens=512", "--ram-gib=1", "--device-gib=0.01", "--rounds=1", "--only=first_token"
    shown = run_python(BENCHMARK, *arguments, "--page-size=16", **ON_A_CPU).stdout
    assert "Telpher moves pages of 16 tokens by heads" in shown
    _, ratios = shown.split("Telpher, over")
    assert re.search(r"^a miss, ms +[\d.]+ +[\d.]+$", ratios, re.MULTILINE)
    assert re.search(r"^a hit and 64 new tokens, ms +[\d.]+ *$", ratios, re.MULTILINE)
    assert "loaded_tokens 3072," in ratios
