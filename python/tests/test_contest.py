"""The benchmarks' handling of their engines, with stand-ins for them."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest


class StandIn(ThreadPoolExecutor):
    def __init__(self, fails_at=None):
        super().__init__(1)
        self._fails_at = fails_at

    def call(self, function, *arguments):
        return self.submit(self._answer, function, arguments)

    def _answer(self, function, arguments):
        if self._fails_at in (function, arguments):
            raise RuntimeError("out of memory")
        return {"run": {"a miss, ms": 7}, "outcome": ([], {})}.get(function)


@pytest.mark.parametrize(("fails_at", "figures"), [("start", []), (("crowd", 1), [7])])
def test_one_engines_failure_leaves_the_other_figures(monkeypatch, capsys, fails_at, figures):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    benchmark = import_module("contest")
    results, options = benchmark.Results(), argparse.Namespace(only=["crowd"], rounds=2)
    benchmark.compete({"frail": StandIn(fails_at), "sound": StandIn()}, options, Path("socket"), results)
    assert (results.table["a miss, ms"]["sound"], results.table["a miss, ms"].get("frail", [])) == ([7, 7], figures)
    [fault] = results.faults
    assert fault.startswith("frail")
    assert "out of memory" in fault
    assert "sound, round 1: a miss, ms 7.0" in capsys.readouterr().out
