import ctypes

import numpy as np
import pytest
from support import RAM_BYTES, attach, chunks, eventually, keys, random_pages

import telpher
from telpher import NO_TENANT, Miss, Priority, Quota, Tier, tenant_of
from telpher._library import library

ALICE, BOB = tenant_of("alice"), tenant_of("bob")


@pytest.mark.parametrize("text", ["", "alice", "sälz", "a\0b"])
def test_tags_are_the_librarys(text):
    tag = ctypes.create_string_buffer(16)
    library().check(library().tenant_of(text.encode(), len(text.encode()), tag))
    assert tenant_of(text) == tenant_of(text.encode()) == tag.raw
    assert (tag.raw == NO_TENANT) == (not text)


def test_a_tenants_day(tmp_path):
    pages, prompt = random_pages(), chunks(range(8))
    options = {"ram_bytes": RAM_BYTES, "dirs": tmp_path, "quotas": {ALICE: Quota(ram_bytes=1 << 20, label="first")}}
    with telpher.Cache(**options) as cache:
        namespace, worker = attach(cache, pages)
        worker.store(prompt, tenant=ALICE).wait()
        assert namespace.lookup(keys(2), tenant=BOB).miss == Miss.NEVER_STORED
        worker.store(prompt, tenant=BOB).wait()
        assert namespace.pin(keys(3), 3600, tenant=ALICE).wait() == telpher.Tally(2, 16384, 1, False)

    with telpher.Cache(**options) as cache:
        loaded = np.zeros_like(pages)
        namespace, worker = attach(cache, loaded)
        eventually(lambda: cache.stats().dirs_indexing == 0)
        task = namespace.prefetch(keys(2), tenant=ALICE)
        eventually(task.done)
        assert task.wait().chunks == 2
        match = namespace.lookup(keys(2), tenant=ALICE, priority=Priority.WAITING, priority_for=5)
        assert (match.tiers, match.miss) == ([Tier.RAM] * 2, Miss.NONE)
        worker.load(prompt, tenant=ALICE, saves=0.5).wait()
        assert (loaded[:8] == pages[:8]).all()
        first = cache.status()["tenants"][0]
        assert [first[key] for key in ("tenant", "label", "pins", "saved_seconds")] == [ALICE.hex(), "first", 3, 0.5]
        assert cache.pin(0, tenant=ALICE).wait().chunks == 3

        assert cache.forget(tenant=ALICE) == telpher.Erased(2, 24576, 2, 0, 0, [])
        assert namespace.lookup(keys(2), tenant=ALICE).miss == Miss.FORGOTTEN
        assert cache.prefetch(model="test").wait().chunks == 2


def test_a_time_to_live():
    with telpher.Cache(ram_bytes=RAM_BYTES, default_quota=Quota(ttl=3600)) as cache:
        namespace, worker = attach(cache, random_pages())
        worker.store(chunks(range(4)), ttl=1).wait()
        eventually(lambda: namespace.lookup(keys(1)).miss == Miss.EXPIRED)
        assert cache.status()["tenants"][0]["ttl_seconds"] == 3600


def test_what_an_erasure_has_not_reached(tmp_path):
    options = {"ram_bytes": RAM_BYTES, "shared_dir": tmp_path, "shared_capacity_bytes": 1 << 24}
    with telpher.Cache(**options), telpher.Cache(**options) as cache:
        with pytest.raises(telpher.UnavailableError, match="other hosts that share the directory"):
            cache.forget(all=True)
        assert len(cache.forget(all=True, check=False).unreached) == 1
        assert cache.forget(all=True, this_host=True).unreached == []


def test_mistakes_never_show_a_salt():
    with telpher.Cache(ram_bytes=RAM_BYTES) as cache:
        namespace, worker = attach(cache, random_pages())
        for words, call in [
            ("tenant_of", lambda: namespace.lookup(keys(1), tenant="secret")),
            ("tenant_of", lambda: worker.store(chunks(range(4)), tenant=b"secret")),
            ("tenant_of", lambda: cache.forget(tenant="secret")),
            ("a tenant, a model or everything", cache.forget),
            ("is empty", lambda: cache.forget(model="", tenant=ALICE)),
            ("is empty", lambda: cache.pin(1, keys=[])),
            ("a time to live", lambda: worker.store(chunks(range(4)), ttl=0)),
            ("a priority for", lambda: namespace.lookup(keys(1), priority=Priority.HIGH)),
        ]:
            with pytest.raises(telpher.InvalidError, match=words) as raised:
                call()
            assert "secret" not in str(raised.value)
