"""A request's way through the core, from its keys to its bytes, in an engine that is only arrays."""

from types import SimpleNamespace

import numpy as np
import pytest

import telpher
from telpher.connector.finder import Finder
from telpher.connector.geometry import CacheGroup, Geometry
from telpher.connector.jobs import Jobs
from telpher.connector.keys import Chain, Epochs
from telpher.connector.limits import Limits
from telpher.connector.lockstep import ALONE
from telpher.connector.offers import Offers
from telpher.connector.progress import Progress, Source
from telpher.connector.shorts import Shorts
from telpher.connector.split import HostView, Seat

BLOCK, CHUNK, WINDOW, BLOCKS = 4, 16, 8, 64


class Text(Chain):
    def __init__(self, root, tokens):
        super().__init__(root, telpher.NO_TENANT, CHUNK, 0)
        self.tokens = np.array(tokens, np.int64)
        self.extend()

    def known_tokens(self):
        return len(self.tokens)

    def _tokens(self, start, end):
        return self.tokens[start:end]

    def _extras(self, start, end, next_media):
        return b"", 0

    def _is_text(self):
        return True


class Engine(Epochs):
    """A request's block at a position has that id, in full attention and in a window."""

    def __init__(self, cache):
        super().__init__(ALONE)
        self.geometry = Geometry.of([CacheGroup(BLOCK, is_full=True), CacheGroup(BLOCK, reach=WINDOW)], CHUNK)
        self.pages = np.zeros((2, BLOCKS, 64), np.uint8)
        identity = telpher.Identity(
            model="m", groups=[telpher.Group([64], g.kept_blocks) for g in self.geometry.groups]
        )
        first_needed = [lambda end: 0, lambda end: max(0, end - WINDOW)]
        view = HostView(cache, [Seat(identity, 0, 0, 0, {0: 0, 1: 1})])
        self.finder = Finder(view, identity, self.geometry, first_needed)
        self.shorts = Shorts(identity, self.geometry, self.finder, first_needed)
        self.worker = cache.namespace(identity).attach(*([pages] for pages in self.pages))

    def begin(self, tokens):
        chain = Text(self._root(""), tokens)
        return Progress(None, chain, self.geometry, Limits(), self.shorts, len(tokens), False, False)

    def store(self, tokens):
        self.pages[:] = np.random.default_rng(0).integers(1, 256, self.pages.shape)
        progress = self.begin(tokens)
        sources = [*progress.to_store(len(tokens) // CHUNK, table), *progress.short_to_store(len(tokens), table, False)]
        self.worker.store([source.chunk for source in sources]).wait()

    def load(self, tokens, start=0):
        progress = self.begin(tokens)
        found = self.finder.find(progress.chain.keys, progress.chain.tenant)
        hit = Offers(self.finder, self.shorts, self.geometry).best(progress, found, start, len(tokens) - 1, None).hit
        if hit.end > start:
            self.worker.load([source.chunk for source in progress.to_load(hit, table, self.finder)]).wait()
        return hit.end


def table(group, positions):
    return positions


@pytest.mark.parametrize(("asked", "start", "end"), [(100, 0, 40), (41, 20, 40), (40, 0, 32), (17, 4, 16), (16, 0, 0)])
def test_a_hit_writes_the_blocks_that_attention_reads_and_no_others(ram_cache, asked, start, end):
    first, second = Engine(ram_cache), Engine(ram_cache)
    first.store(range(40))
    assert second.load(range(asked), start) == end
    expected = np.zeros_like(first.pages)
    for group, low in enumerate([start, max(start, end - WINDOW)]):
        expected[group, low // BLOCK : end // BLOCK] = first.pages[group, low // BLOCK : end // BLOCK]
    assert (second.pages == expected).all()


def test_one_other_token_ends_the_hit_before_its_chunk(ram_cache):
    Engine(ram_cache).store(range(40))
    assert [Engine(ram_cache).load([*range(place), 99, *range(place + 1, 50)]) for place in (0, 20, 39)] == [0, 16, 32]


def test_an_answer_that_is_read_late_costs_no_later_hit(ram_cache, monkeypatch):
    monkeypatch.setattr("telpher.connector.finder._SLOW_SECONDS", -1)
    engine = Engine(ram_cache)
    engine.store(range(40))
    assert [engine.load(range(50)) for _ in range(2)] == [40, 40]


def test_a_later_epoch_is_one_engines_own(ram_cache):
    engine, other = Engine(ram_cache), Engine(ram_cache)
    engine.store(range(40))
    for renewed in engine, other:
        renewed.renew()
    assert engine.load(range(50)) == 0
    engine.store(range(40))
    assert (engine.load(range(50)), other.load(range(50))) == (40, 0)


def test_a_store_keeps_its_blocks_until_every_rank_has_ended_it(ram_cache):
    released, now = [], [0.0]
    jobs = Jobs(lambda sources: SimpleNamespace(release=lambda: released.append(sources)), 2, lambda: now[0])
    sources = [Source(telpher.Chunk(telpher.NO_KEY, [0]), 0, Engine(ram_cache).begin([]))]
    jobs.start_store(sources, overtakes=False)
    [store] = jobs.take_stores()
    assert (list(jobs.settle({store.job: 1}, {store.job})), released, jobs.is_late()) == ([], [], False)
    now[0] = 3
    assert jobs.is_late()
    assert [job.failed for job in jobs.settle({store.job: 1}, ())] == [True]
    assert (released, jobs.is_storing()) == ([sources], False)
