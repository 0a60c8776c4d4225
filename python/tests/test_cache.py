import dataclasses
import gc
import itertools
import os
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from support import RAM_BYTES, attach, chunks, eventually, identity, is_up, keys, random_pages, run_python

import telpher
from telpher import Chunk, Event, EventKind, Result, Tier

KEY = keys(1)[0]


def test_a_load_fills_exactly_its_blocks(ram_cache):
    pages = random_pages()
    namespace, worker = attach(ram_cache, pages)
    assert worker.store(chunks([7, 1, 4, 2, 0, 3, 6, 5])).wait() == [Result(None, Tier.RAM)] * 2
    match = namespace.lookup(keys(3))
    assert (match.prefix, match.tiers) == (2, [Tier.RAM] * 2)

    expected = pages.copy()
    expected[[30, 9, 20, 11, 15, 14]] = pages[[7, 1, 4, 2, 6, 5]]
    job = worker.load([Chunk(KEY, np.array([30, 9, 20, 11])), Chunk(keys(2)[1], (15, 14), first_block=2)])
    eventually(job.poll)
    assert job.poll() == job.wait() == [Result(None, Tier.RAM)] * 2
    assert np.array_equal(pages, expected)
    stats = ram_cache.stats()
    assert (stats.chunks, stats.ram_hits, stats.ram_capacity_bytes) == (2, 2, RAM_BYTES)


def test_a_damaged_file_fails_only_its_chunk(tmp_path):
    pages, folder = random_pages(), tmp_path / "kv caché"
    with telpher.Cache(dirs=folder, ram_bytes=RAM_BYTES) as cache:
        attach(cache, pages)[1].store(chunks(range(8)))
        cache.flush()
        assert cache.stats().written_bytes == pages[:8].nbytes
    (file,) = folder.rglob(f"*{keys(2)[1].hex()}*")
    file.write_bytes(file.read_bytes().replace(pages[5].tobytes(), pages[6].tobytes()))

    with telpher.Cache(dirs=[str(folder)], ram_bytes=RAM_BYTES) as cache:
        namespace, worker = attach(cache, pages)
        assert namespace.lookup(keys(2)).tiers == [Tier.DISK] * 2
        job = worker.load(chunks(range(8, 20)))
        with pytest.raises(telpher.CorruptError, match="2 of 3 chunks failed"):
            job.wait()
        good, damaged, missing = job.wait(check=False)
        assert good == Result(None, Tier.DISK)
        assert (type(damaged.error), type(missing.error)) == (telpher.CorruptError, telpher.NotFoundError)
        assert keys(3)[2].hex() in str(missing.error)
        assert np.array_equal(pages[8:12], pages[:4])
        assert namespace.lookup(keys(2)).prefix == 1


def test_every_field_of_an_identity_counts(ram_cache):
    base = telpher.Identity(model="m", groups=[telpher.Group([64])], ranks=2, extra={"a": "b"})
    changes = [{"model": "n"}, {"weights": "w"}, {"data_type": "w"}, {"ranks": 3}, {"extra": {"ab": ""}}]
    groups = [telpher.Group([65]), telpher.Group([64], 8), telpher.Group([64], replicated=True)]
    changes += [{"groups": [group]} for group in groups]
    digests = {ram_cache.namespace(dataclasses.replace(base, **change)).digest for change in [{}, {}, *changes]}
    assert len(digests) == 1 + len(changes)


def test_a_hit_needs_every_rank_and_group(ram_cache):
    wide, narrow = random_pages(), random_pages(page_bytes=8)
    groups = [telpher.Group([256], 4), telpher.Group([8], 1)]
    namespace = ram_cache.namespace(telpher.Identity(model="m", groups=groups, ranks=2))
    workers = [namespace.attach([wide], [narrow], rank=rank) for rank in range(2)]
    for worker in workers:
        assert namespace.lookup([KEY], groups=[1]).prefix == 0
        worker.store([Chunk(KEY, [3], group=1)]).wait()
    assert namespace.lookup([KEY]).prefix == 0
    assert namespace.lookup([keys(2)[1], KEY], groups=[1], each=True).tiers == [Tier.NONE, Tier.RAM]
    workers[1].load([Chunk(KEY, [9], group=1)]).wait()
    assert np.array_equal(narrow[9], narrow[3])


def test_a_hold_lasts_until_released_and_a_peek_is_no_use(ram_cache):
    namespace, worker = attach(ram_cache, random_pages())
    worker.store(chunks(range(4))).wait()
    with namespace.lookup([KEY], hold=600, peek=True) as match:
        assert (ram_cache.stats().holds, ram_cache.stats().ram_hits) == (1, 0)
    assert ram_cache.stats().holds == 0
    match.release()
    namespace.lookup([KEY], hold=600)
    assert ram_cache.stats().holds == 1


def test_events(ram_cache):
    namespace, worker = attach(ram_cache, random_pages(4000, 8))
    with namespace.subscribe() as events, ThreadPoolExecutor() as threads:
        assert events.poll() == events.next(timeout=0.01) == []
        waiting = threads.submit(events.next)
        worker.store(chunks(range(4))).wait()
        assert waiting.result() == [Event(EventKind.STORED, KEY, 0)]
        worker.store(chunks(range(4000)), wait=True).wait()
        assert sorted(event.key for event in events.poll()) == sorted(keys(1000)[1:])
        waiting = threads.submit(events.next)
        events.close()
        assert isinstance(waiting.exception(), telpher.ClosedError)


def test_a_dead_server_is_a_miss(ram_server):
    with telpher.Cache(server=ram_server.socket) as cache:
        namespace, worker = attach(cache, random_pages())
        worker.store(chunks(range(4))).wait()
        ram_server.kill()
        eventually(lambda: not is_up(cache))
        assert namespace.lookup([KEY]).prefix == 0
        with pytest.raises(telpher.UnavailableError):
            worker.load(chunks(range(4))).wait()
    with pytest.raises(telpher.UnavailableError, match=re.escape(str(ram_server.socket))):
        telpher.Cache(server=ram_server.socket)


def test_a_server_with_more_ram_than_there_is_room_for(ram_server):
    telpher.Cache(server=ram_server.socket, max_server_ram_bytes=RAM_BYTES).close()
    with pytest.raises(telpher.UnavailableError, match=r"has 32 MiB of RAM.*room for 31 MiB"):
        telpher.Cache(server=ram_server.socket, max_server_ram_bytes=RAM_BYTES - 1)


def test_use_after_close(ram_cache):
    pages = random_pages()
    namespace, worker = attach(ram_cache, pages)
    ram_cache.close()
    ram_cache.close()
    calls = [ram_cache.flush, ram_cache.stats, namespace.subscribe, worker.wait_ready, lambda: namespace.lookup([KEY])]
    for call in [*calls, lambda: namespace.attach([pages]), lambda: worker.store(chunks(range(4)))]:
        with pytest.raises(telpher.ClosedError):
            call()
    worker.close()


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_submit_keeps_no_reference_to_its_chunks(ram_cache, kind):
    _, worker = attach(ram_cache, random_pages(2000, 8))
    blocks = kind(range(1000, 1004))
    chunk = Chunk(os.urandom(32), blocks, os.urandom(32), np.int32(0), np.int32(0))
    parts = chunk, blocks, blocks[0], chunk.key, chunk.parent, chunk.group, chunk.first_block
    before = [sys.getrefcount(part) for part in parts]
    worker.store([chunk]).wait()
    for bad in None, Chunk(b"short", blocks), Chunk(KEY, [0.5]), Chunk(KEY, [-1]):
        with pytest.raises(telpher.InvalidError):
            worker.store([chunk, bad, chunk])
        del bad
    gc.collect()
    assert [sys.getrefcount(part) for part in parts] == before


def test_blocks_that_shrink_while_they_are_read_are_refused(ram_cache):
    class Clears:
        def __index__(self):
            blocks.clear()
            return 0

    blocks = [Clears(), 1, 2, 3]
    with pytest.raises(telpher.InvalidError, match="cannot be read"):
        attach(ram_cache, random_pages())[1].store([Chunk(KEY, blocks)])


def test_a_chunk_pickles_with_every_field():
    chunk = Chunk(*range(1, 1 + len(dataclasses.fields(Chunk))))
    assert pickle.loads(pickle.dumps(chunk)) == chunk


def test_paths_are_taken_as_meant_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    telpher.Cache(ram_bytes=1 << 20, dirs=["~/kv", (tmp_path / "by url").as_uri()]).close()
    for bad, cause in ("s3://bucket/kv", "is a bucket"), ("a,./b", "looks like a list"), (" kv", "white space"):
        with pytest.raises(telpher.InvalidError, match=cause):
            telpher.Cache(ram_bytes=1 << 20, dirs=bad)
    assert sorted(path.parent for path in tmp_path.rglob("telpher-v1")) == [tmp_path / "by url", tmp_path / "home/kv"]


def test_a_directory_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(telpher.InvalidError, match=r"every user can write.*chmod go-w"):
        telpher.Cache(ram_bytes=1 << 20, dirs=tmp_path)


def test_empty_requests(ram_cache):
    namespace, worker = attach(ram_cache, random_pages())
    assert namespace.lookup([]).tiers == worker.load([]).wait() == worker.store([]).wait() == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Chunk(b"short", range(4)), "chunk 1: its key is b'short'"),
        (Chunk(KEY + b"long", range(4)), "want 32 bytes"),
        (Chunk("x" * 32, range(4)), "its key is 'xxx"),
        (Chunk(KEY, range(4), None), "its parent is None"),
        (Chunk(KEY, [0, 1, 2, 32]), "block id 32"),
        (Chunk(KEY, [0, 1, 2, -1]), "block id -1"),
        (Chunk(KEY, [0, 1, 2, 2**32]), "4294967296, which is out of range"),
        (Chunk(KEY, [0, 1, 2, 3.0]), "3.0: want an integer"),
        (Chunk(KEY, [0, 1, 2, 2**64]), "18446744073709551616, which is out of range"),
        (Chunk(KEY, range(4), group=2**32), "its group is 4294967296"),
        (Chunk(KEY, range(4), first_block=None), "its first_block is None"),
        (Chunk(KEY, 3), "its blocks are 3"),
        (Chunk(KEY, itertools.count()), "its blocks are count(0)"),
        (Chunk(KEY, [0]), "a store needs all 4"),
        (Chunk(KEY, range(4), group=1), "group 1"),
        (KEY, "chunk 1 is a bytes"),
    ],
)
def test_a_bad_chunk_is_named_and_nothing_moves(ram_cache, bad, message):
    _, worker = attach(ram_cache, random_pages())
    with pytest.raises(telpher.InvalidError, match=re.escape(message)):
        worker.store([*chunks(range(4)), bad])
    ram_cache.flush()
    assert ram_cache.stats().chunks == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: telpher.Cache(ram_bytes=2**64 + 2**24), "ram_bytes is 18446744073726328832"),
        (lambda _: telpher.Cache(ram_bytes="4GiB"), "ram_bytes is '4GiB'"),
        (lambda _: telpher.Cache(policy="fifo"), "fifo"),
        (lambda _: telpher.Cache(max_server_ram_bytes=-1), "MaxServerRAMBytes of -1"),
        (lambda _: telpher.Cache(server=""), "server is empty"),
        (lambda _: telpher.Cache(shared_dir=""), "shared_dir is empty"),
        (lambda _: telpher.Cache(s3=""), "s3 is empty"),
        (lambda _: telpher.Cache(server="$RUNTIME/s", server_may_be_down=True), "variable that nothing has expanded"),
        (lambda _: telpher.Cache(timeout=float("nan")), "timeout is nan"),
        (lambda cache: cache.namespace(identity(random_pages(), weights="a\0b")), "weights has a NUL"),
        (lambda cache: cache.namespace(identity(random_pages(), extra={"theta": 1e4})), "extra['theta'] is 10000.0"),
        (lambda cache: attach(cache, random_pages())[0].lookup([b"a" * 31, b"b" * 33]), "want 32 bytes"),
        (lambda _: telpher.next_key(KEY, [1, 2]), "content is a list: want bytes"),
        (lambda cache: attach(cache, random_pages())[0].lookup(KEY), "keys is one key"),
        (lambda cache: attach(cache, random_pages())[0].lookup([KEY], hold=-1), "hold is -1"),
        (lambda cache: attach(cache, random_pages())[1].store(Chunk(KEY, range(4))), "want a list"),
        (lambda cache: attach(cache, random_pages())[1].store([], stream=7), "no stream of host"),
    ],
)
def test_a_bad_argument_is_named(ram_cache, call, message):
    with pytest.raises(telpher.InvalidError, match=re.escape(message)):
        call(ram_cache)


def test_an_encrypted_directory_needs_its_key(tmp_path):
    key_file, options = tmp_path / "keys", {"ram_bytes": RAM_BYTES, "dirs": tmp_path / "kv", "min_free_bytes": -1}
    key_file.write_text("a1" * 32)
    with telpher.Cache(**options, key_file=key_file) as cache:
        attach(cache, random_pages())[1].store(chunks(range(4)), wait=True).wait()
    with pytest.raises(telpher.InvalidError, match="no key file"):
        telpher.Cache(**options)
    with telpher.Cache(**options, key_file=key_file) as cache:
        pages = np.zeros_like(random_pages())
        assert attach(cache, pages)[1].load(chunks(range(4))).wait() == [Result(None, Tier.DISK)]
        assert np.array_equal(pages[:4], random_pages()[:4])


def test_a_directory_that_two_caches_share(tmp_path):
    options = {"ram_bytes": RAM_BYTES, "shared_dir": tmp_path, "shared_capacity_bytes": 1 << 30, "min_free_bytes": -1}
    with telpher.Cache(**options) as first, telpher.Cache(**options) as second:
        attach(first, random_pages())[1].store(chunks(range(8)), wait=True).wait()
        first.flush()
        pages = np.zeros_like(random_pages())
        namespace, worker = attach(second, pages)
        assert namespace.lookup(keys(2), local=True).prefix == 0
        assert namespace.lookup(keys(2)).tiers == [Tier.SHARED] * 2
        assert worker.load(chunks(range(4))).wait() == [Result(None, Tier.SHARED)]
        assert np.array_equal(pages[:4], random_pages()[:4])
        match = namespace.lookup(keys(2), peek=True)
        assert [tier for tier in Tier if tier > Tier.DISK and match.rate(tier)] == [Tier.SHARED]

        shared = second.tier_stats(Tier.SHARED)
        assert (shared.enabled, shared.down, shared.hits, shared.capacity_bytes) == (True, False, 2, 1 << 30)
        assert second.tier_stats(Tier.S3).enabled is False
        with pytest.raises(telpher.InvalidError, match="tier 1"):
            second.tier_stats(Tier.RAM)


def test_an_s3_url_leads_to_its_bucket():
    asked = []

    class Refuser(BaseHTTPRequestHandler):
        def refuse(self):
            asked.append((self.path.split("/")[1].split("?")[0], "Credential=KEYID/" in self.headers["Authorization"]))
            self.send_error(403)

        do_GET = do_HEAD = do_PUT = refuse

    source = """
        try:
            telpher.Cache(ram_bytes=RAM_BYTES, s3="s3://chunks/prefix")
        except telpher.Error as error:
            print(error)
    """
    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = run_python(
            source,
            AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{server.server_port}",
            AWS_REGION="us-east-1",
            AWS_ACCESS_KEY_ID="KEYID",
            AWS_SECRET_ACCESS_KEY="secret",
            AWS_EC2_METADATA_DISABLED="true",
        )
        server.shutdown()
    assert set(asked) == {("chunks", True)}
    assert "chunks" in done.stdout
