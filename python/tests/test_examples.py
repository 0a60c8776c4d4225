import json
import sys

import pytest
from support import ROOT, run


@pytest.mark.download
def test_transformers_resumes_in_a_new_process(need, tmp_path):
    need("torch")
    need("transformers")
    # The answer is in the first chunk, so only a right cache gives it.
    prompt = "The password is marmalade. The password is marmalade. " + "It was a quiet day in the village. " * 15
    command = [sys.executable, ROOT / "examples/transformers/resume.py", "--dir", tmp_path, prompt + "The password is"]
    first, second = (run(*command, "--new-tokens", 4).stdout.split("\n", 1) for _ in range(2))
    assert first[0].startswith("loaded 0 of")
    assert second[0].startswith("loaded 128 of")
    assert "marmalade" in first[1]
    assert second[1] == first[1]


def test_the_benchmarks_run(need):
    need("torch")
    need("transformers")
    rows = json.loads(run(sys.executable, ROOT / "python/benchmarks/bench.py", "--quick", "--json").stdout)["rows"]
    assert {row["name"].split()[0] for row in rows} == {"arena", "submit", "cache", "product", "store", "load"}
    assert all(row["value"] > 0 and row["baseline"] > 0 for row in rows)


def test_the_transfer_benchmark_runs():
    done = run(sys.executable, ROOT / "python/benchmarks/transfer.py", "--quick", "--json", "--seconds", 0.01)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["section"] for row in rows] == ["tcp"] * 10 + ["shm"] * 5
    assert all(row["gb_per_s"] > 0 for row in rows)
