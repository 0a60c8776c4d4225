from collections.abc import Sequence

from vllm.v1.core.block_pool import BlockPool

from ..connector.progress import Source


class Pins:
    def __init__(self, pool: BlockPool, sources: Sequence[Source]) -> None:
        self._pool = pool
        self._blocks = [pool.blocks[block] for source in sources for block in source.chunk.blocks]
        pool.touch(self._blocks)

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for block in self._blocks)

    def release(self) -> None:
        # vLLM reuses first what is freed first, and a prefix is worth more than its end.
        self._pool.free_blocks(reversed(self._blocks))
        self._blocks = []
