import pickle

import numpy as np
import pytest

import telpher

LAYERS, HEADS, ROWS, ELEMENTS = 3, 4, 32, 64
GROUP = telpher.DescribedGroup(layers=range(LAYERS), heads=HEADS, row_bytes=2 * ELEMENTS, chunk_rows=ROWS)
KEY = telpher.next_key(telpher.NO_KEY, b"tokens")
KV = np.random.default_rng(1).normal(size=(LAYERS, HEADS, ROWS, ELEMENTS)).astype(np.float16)

# Each names the dimensions of an engine's memory, from the outermost on: layer, block, head and row.
ORDERS = ["lbhr", "lbrh", "bhlr", "hlbr"]


class Engine:
    """All the workers of one split, each with room for two chunks."""

    def __init__(self, cache, ranks=1, stages=(0,), block_rows=8, order="lbhr", **split):
        identity = telpher.Identity(model="m", data_type="float16", groups=[GROUP], ranks=ranks, stages=stages, **split)
        self.namespace, self.block_rows, self.workers = cache.namespace(identity), block_rows, []
        for stage, (first, end) in enumerate(zip(stages, [*stages[1:], LAYERS], strict=True)):
            for rank in range(ranks):
                share = KV[first:end, rank * HEADS // ranks :][:, : max(HEADS // ranks, 1)]
                sizes = {"l": end - first, "b": 2 * ROWS // block_rows, "h": share.shape[1], "r": block_rows}
                memory = np.zeros([sizes[name] for name in order] + [ELEMENTS], np.float16)
                view = memory.transpose([order.index(name) for name in "lbhr"] + [4])
                self.workers.append((self.namespace.attach(list(view), rank=rank, stage=stage), view, share))

    def place(self, view, share, rows):
        """Puts a worker's first rows into the last blocks, backwards, and returns the chunk."""
        blocks = [view.shape[1] - 1 - i for i in range(-(-rows // self.block_rows))]
        for row in range(rows):
            view[:, blocks[row // self.block_rows], :, row % self.block_rows] = share[:, :, row]
        return telpher.Chunk(KEY, blocks, rows=rows)

    def store(self, rows=ROWS, workers=slice(None)):
        for worker, view, share in self.workers[workers]:
            view[...] = 7
            worker.store([self.place(view, share, rows)]).wait()

    def load(self, rows=ROWS):
        assert self.namespace.lookup([KEY]).prefix == 1
        for worker, view, share in self.workers:
            want = np.zeros_like(view)
            worker.load([self.place(want, share, rows)], by_layer=True).wait()
            assert np.array_equal(view, want)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rows", [ROWS, 13])
def test_a_split_loads_into_any_layout_and_block_size(ram_cache, order, rows):
    Engine(ram_cache, 2, (0, 1), 16, "lbrh").store(rows)
    Engine(ram_cache, 2, (0, 1), 4, order).load(rows)


def test_a_lookup_answers_for_one_host(ram_cache):
    first, second = (Engine(ram_cache, 2, (0, 2), hosts=[0, 0, 1, 1], host=host, label="shown") for host in (0, 1))
    first.store(workers=slice(2))
    assert [engine.namespace.lookup([KEY]).prefix for engine in (first, second)] == [1, 0]
    assert first.namespace.digest == Engine(ram_cache).namespace.digest


def test_an_opaque_group_may_be_left_out_and_short(ram_cache):
    pages = np.arange(8 * 64, dtype=np.uint16).reshape(8, 64)
    namespace = ram_cache.namespace(telpher.Identity(model="m", groups=[telpher.Group([128], 4)] * 2))
    worker, want = namespace.attach([], [pages]), pages[[0, 1, 2, 3, 4, 5, 0, 1]]
    worker.store([pickle.loads(pickle.dumps(telpher.Chunk(KEY, [0, 1], group=1, rows=2)))]).wait()
    worker.load([telpher.Chunk(KEY, [6, 7], group=1, rows=2)]).wait()
    assert np.array_equal(pages, want)
    assert [namespace.lookup([KEY], groups=[group]).prefix for group in (0, 1)] == [0, 1]


GOOD = np.zeros((4, HEADS, 8, ELEMENTS), np.float16)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([GOOD] * 2, "2 tensors in the layout, and 3"),
        ([GOOD[0]] * 3, r"want a view of shape \(blocks, heads"),
        ([GOOD[:, :2]] * 3, "gives this rank 4 heads"),
        ([np.zeros((4, HEADS, 8, 2 * ELEMENTS), np.float16)[..., ::2]] * 3, "dense rows of 128 bytes"),
        ([GOOD[:, ::-1]] * 3, "run backwards"),
        ([np.lib.stride_tricks.as_strided(GOOD, strides=(4096, 128, 128, 2))] * 3, "would overlap"),
        ([GOOD[:, :, :5]] * 3, "does not divide"),
        ([], "no group has a tensor"),
    ],
)
def test_views_that_do_not_fit_are_refused(ram_cache, tensors, cause):
    with pytest.raises(telpher.InvalidError, match=cause):
        ram_cache.namespace(telpher.Identity(model="m", groups=[GROUP])).attach(tensors)


@pytest.mark.parametrize("rows", [ROWS, 13])
def test_what_one_split_stored_loads_into_another(ram_server, rows):
    with telpher.Cache(server=ram_server.socket) as first, telpher.Cache(server=ram_server.socket) as second:
        others = [Engine(second), Engine(second, 8, (0, 2), 4, "bhlr")]
        Engine(first, 2, (0, 1), 16, "lbrh").store(rows)
        for engine in others:
            engine.load(rows)
