"""Forks its workers as vLLM does on a GPU: after importing the connector, and before making the scheduler."""

import multiprocessing
import sys
from pathlib import Path

import telpher.vllm  # noqa: F401

from .engine import Engine, prompt
from .rank import Rank


class ForkedRank:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        context.Process(target=self._serve, args=(theirs, arguments), daemon=True).start()
        theirs.close()

    @staticmethod
    def _serve(pipe, arguments):
        rank = Rank(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(rank, method)(*arguments))

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._pipe.recv()

        return call


if __name__ == "__main__":
    model, socket = sys.argv[1:]
    options = {"make_rank": ForkedRank, "tensor_parallel_size": 2, "enable_prefix_caching": False}
    engine = Engine(Path(model), {"server": socket, "chunk_tokens": 64}, **options)
    loaded = [engine.ask(prompt(200)) for _ in range(2)]
    engine.close()
    print(*loaded)
