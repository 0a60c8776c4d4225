import pytest
from support import attach, chunks, eventually, identity, keys, random_pages

import telpher


def test_identities_are_listed_with_what_they_hold(tmp_path):
    with telpher.Cache(ram_bytes=1 << 20, dirs=tmp_path) as cache:
        assert cache.identities() == []
        namespace, worker = attach(cache, random_pages())
        worker.store(chunks(range(8))).wait()
        cache.flush()
        eventually(lambda: cache.identities()[0].open)
        (listed,) = cache.identities()
        assert (listed.digest, listed.label) == (namespace.digest, namespace.identity.model)
        assert (listed.chunks, listed.ram_bytes, listed.disk_bytes) == (2, 2 * 4096, 4 * 4096)
    with pytest.raises(telpher.ClosedError):
        cache.identities()


def test_fields_tell_identities_apart(ram_cache):
    for rope in "1", "é\n2":
        ram_cache.namespace(identity(random_pages(), extra={"rope": rope}))
    eventually(lambda: len(ram_cache.identities()) == 2)
    first, second = (set(listed.fields.items()) for listed in ram_cache.identities())
    assert first ^ second == {("extra.rope", "1"), ("extra.rope", "é\n2")}


def test_a_hold_ends_with_another_caches_loads(ram_server):
    with telpher.Cache(server=ram_server.socket) as prefill, telpher.Cache(server=ram_server.socket) as decode:
        namespace, giver = attach(prefill, random_pages())
        _, taker = attach(decode, random_pages())
        prompt = chunks(range(8))
        giver.store(prompt).wait()
        with pytest.raises(telpher.InvalidError, match="needs a time"):
            namespace.lookup(keys(2), until_loaded=True)
        namespace.lookup(keys(2), hold=600, until_loaded=True)
        giver.load(prompt).wait()
        taker.load(prompt[:1]).wait()
        assert prefill.stats().holds == 1
        taker.load(prompt[1:]).wait()
        assert prefill.stats().holds == 0
