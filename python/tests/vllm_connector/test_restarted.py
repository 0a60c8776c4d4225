"""A real vLLM takes no chunk from an engine with other routing or other weights."""

import sys
from pathlib import Path

import pytest
from support import run
from vllm.platforms import current_platform


@pytest.mark.skipif(not current_platform.is_cpu(), reason="a process that has seen a GPU cannot fork")
@pytest.mark.parametrize("case", ["simulated_routing", "second_repository", "subfolder"])
def test_in_real_vllm(server, tmp_path, case):
    command = sys.executable, "-m", f"{__package__}.restarted", case, tmp_path / "model", server.socket
    run(*command, cwd=Path(__file__).parents[1], timeout=900)
