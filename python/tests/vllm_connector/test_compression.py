"""KV is compressed unless the engine says otherwise, and every engine loads both kinds."""

import pytest
from servers import stats

from .engine import prompt
from .layers import FULL
from .rank import Rank


class FewExponents(Rank):
    def _page(self, *arguments):
        page = super()._page(*arguments)
        page[..., 1::2] &= 0x80
        return page


@pytest.mark.parametrize("way", ["before", "within"])
@pytest.mark.parametrize("compression", [None, "false"])
def test_compression(start, server, force, compression, way):
    force(way)
    options = {"layers": [FULL] * 4, "make_rank": FewExponents}
    start(settings={"compression": compression}, **options).ask(prompt(200))
    after = stats(server.socket)
    assert (after.ram_bytes < after.ram_plain_bytes) == (compression is None)
    assert start(settings={"compression": bool(compression)}, **options).ask(prompt(200)) == 192
