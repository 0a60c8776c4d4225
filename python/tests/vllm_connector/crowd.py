"""Runs more requests than vLLM's cache holds, so that it preempts them and they load; then again with damaged files.

In vLLM's batch-invariant mode, every answer has to be that of the request alone, to the last bit.
"""

import json
import os
import sys
from pathlib import Path

from servers import Server, chunk_files, damage, stats
from support import eventually

from .offline import forget, one_by_one, random_prompts, start, together

PREFIX, ANSWER = 512, 300
# Five requests can start, and three can end.
ROOM = {"block_size": 16, "num_gpu_blocks_override": 170, "max_model_len": 1024}


def main(folder, socket, arguments):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    server = Server(socket, Path(folder, "chunks"))
    try:
        llm = start("full", str(Path(folder, "model")), socket, json.loads(arguments) | ROOM)
        prompts = random_prompts(PREFIX)
        alone = [answer[:2] for answer in one_by_one(llm, prompts, ANSWER)]
        assert stats(socket).loaded_bytes == 0

        def crowd():
            forget(llm)
            assert [answer[:2] for answer in together(llm, prompts, ANSWER)] == alone
            return stats(socket)

        # With fresh keys, only a request that was preempted has anything to load.
        assert llm.reset_prefix_cache(reset_connector=True)
        assert crowd().loaded_bytes > 0

        server.stop()
        for path in chunk_files(server.folder)[::3]:
            damage(path)
        server.start()
        # Until the connector has found the new server, everything misses.
        eventually(lambda: crowd().corrupt_parts > 0)
        loaded_bytes = stats(socket).loaded_bytes
        assert crowd().loaded_bytes > loaded_bytes
    finally:
        server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
