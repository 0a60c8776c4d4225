"""A rank whose model works token by token, as a real one does, and so leaves the rest of a block as it was."""

import hashlib
from functools import partial

import torch

from .rank import Rank
from .rows import RowRank, as_rows

# What earlier requests have left in every block. A consumer has another byte.
STALE = 0xA5


class TokenRank(Rank):
    def __init__(self, config, *arguments, **named):
        super().__init__(config, *arguments, **named)
        for name in self._layers:
            self._pages(name).fill_(STALE + (config.kv_transfer_config.kv_role == "kv_consumer"))

    def has_foreign_bytes(self):
        """Says whether a consumer has got rows that another engine never wrote."""
        return any((self._pages(name) == STALE).all(-1).any() for name in self._layers)

    def _compute(self, work, name, group, may_fail):
        pages, table = self._pages(name), torch.tensor(work.tables[group])
        heads, size, width = pages.shape[1:]
        rows = self._rows(work, name, heads, width)
        reads, writes = torch.arange(work.reads_from[group], work.start), torch.arange(work.start, len(work.tokens))
        if not torch.equal(pages[table[reads // size], :, reads % size], rows[reads]):
            assert may_fail, f"rank {self._number} read wrong bytes in {name}"
            work.is_garbage = True
        pages[table[writes // size], :, writes % size] = rows[writes] ^ int(work.is_garbage)

    def _rows(self, work, name, heads, width):
        """Each depends on every token up to its own, and on which of the model's heads it is."""
        ranks = self._config.parallel_config.tensor_parallel_size
        state, data = hashlib.shake_128(repr((work.flavour, name)).encode()), bytearray()
        for token in work.tokens:
            state.update(token.to_bytes(4, "little"))
            data += state.digest(ranks * heads * width)
        return torch.frombuffer(data, dtype=torch.uint8).view(-1, ranks, heads, width)[:, self._number % ranks]


class _DescribedRank(TokenRank, RowRank):
    pass


def as_described(*arguments, **named):
    """Is as_rows with this model."""
    options = as_rows(*arguments, **named)
    return options | {"make_rank": partial(_DescribedRank, **options["make_rank"].keywords)}
