"""Files that the first release's connector wrote hit in a real vLLM, and give the right answers."""

import os
from functools import partial

import pytest
from support import eventually
from vllm.platforms import current_platform

import telpher
import telpher.vllm._identity
from telpher.vllm._versions import release

from . import released
from .real import RealEngine
from .test_migration import copy_sample, identities

# Of the machine on which that release wrote its files.
HARDWARE = "x86_64 AVX512 amx=False"


def pose_as_the_first_machine(folder):
    os.chdir(folder)
    telpher.vllm._identity.hardware = lambda _: HARDWARE


@pytest.mark.skipif(
    (release(), os.uname().machine) != ("0.35.0", "x86_64") or not current_platform.is_cpu(),
    reason="the files are of vLLM 0.35 on x86",
)
def test_files_that_the_release_wrote(server, tmp_path):
    server.stop()
    copy_sample("vllm-1", server.folder)
    server.start()
    released.save_files(tmp_path)
    settings = released.SETTINGS | {"server": str(server.socket)}
    engine = RealEngine("model", settings, base=released.ENGINE, prepare=partial(pose_as_the_first_machine, tmp_path))
    try:
        answers = [engine.ask(released.PROMPT, adapter=adapter) for adapter in (None, released.ADAPTER)]
        assert [answer.cached for answer in answers] == [64, 64]
        for answer, adapter in zip(answers, (None, released.ADAPTER), strict=True):
            assert answer.equals(engine.truth(released.PROMPT, adapter=adapter))
        assert not answers[0].equals(answers[1])
        eventually(lambda: [entry.chunks for entry in identities(server)] == [4, 4])
    finally:
        engine.close()
