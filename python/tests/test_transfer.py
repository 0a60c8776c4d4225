import array
import mmap
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import missing
from peer import Peer, noise
from support import PATIENCE, free_port, run_python

import telpher
from telpher import transfer

both_paths = pytest.mark.parametrize("shared", [False, True], ids=["tcp", "shm"])


@both_paths
def test_put_get_and_notify(agent, peer, shared):
    key = peer.offer(noise(3 << 20), shared=shared)
    data = np.zeros(3 << 20, np.uint8)
    region, endpoint = agent.register(data), agent.connect(peer.address)
    route = endpoint.route(region, key)
    assert route.path == ("shm" if shared else "tcp")
    assert route.reason.startswith("process: ")

    assert endpoint.get(region, key).wait() is None
    assert np.array_equal(data, noise(3 << 20))
    data[:] = noise(3 << 20, seed=1)
    endpoint.put(region.span(0, 1000), key.span(key.size - 1000), notify=b"with\0data")
    assert peer("agent.receive(60)") == transfer.Notification("test", b"with\0data")
    assert np.array_equal(peer("data"), np.concatenate([noise(3 << 20)[:-1000], data[:1000]]))


@pytest.mark.parametrize("data", [b"", b"x" * 65536], ids=["empty", "largest"])
def test_notifications_at_their_limits(agent, data):
    endpoint, region = agent.connect(agent.address), agent.alloc(8, "read-write")
    assert (agent.receive(0), agent.receive(0.01)) == (None, None)
    endpoint.notify(data).wait()
    endpoint.put(region.span(0, 0), region.span(0, 0), notify=data).wait()
    assert [agent.receive(0) for _ in range(3)] == [transfer.Notification("test", data)] * 2 + [None]
    with pytest.raises(telpher.LimitError, match="65537 bytes"):
        endpoint.notify(bytes(65537)).wait()


@both_paths
def test_atomics_from_threads(agent, peer, shared):
    key, endpoint = peer.offer(np.zeros(2, np.uint64), shared=shared), agent.connect(peer.address)
    with ThreadPoolExecutor(4) as threads:
        seen = threads.map(lambda _: endpoint.fetch_add(key, 8, 1).wait(), range(200))
    assert sorted(seen) == list(range(200))
    assert endpoint.compare_and_swap(key, 8, 7, 1).wait() == 200
    assert endpoint.compare_and_swap(key, 8, 200, 2**64 - 1).wait() == 200
    assert endpoint.fetch_add(key, 8, -2).wait() == 2**64 - 1
    assert peer("data.tolist()") == [0, 2**64 - 3]


@both_paths
def test_a_list_of_100_000_pages_by_index(agent, peer, shared):
    pages = noise(200_000 * 16).reshape(200_000, 16)
    peer.offer(np.zeros((150_000, 16), np.uint8), shared=shared)
    prepared = agent.connect(peer.address).prepare(agent.register(pages).pages(), peer("region.pages(data)"))
    random = np.random.default_rng(2)
    here, there = random.permutation(200_000)[:100_000], random.permutation(150_000)[:100_000]
    prepared.put(here, there.astype(np.int32)).wait()
    expected = np.zeros((150_000, 16), np.uint8)
    expected[there] = pages[here]
    assert np.array_equal(peer("data"), expected)

    prepared.get([], []).wait()
    prepared.get(range(3), there[:3].tolist()).wait()
    assert np.array_equal(pages[:3], expected[there[:3]])
    for picked in there[:6:2], there[:3].astype(np.uint64), np.frombuffer(b"." + there[3:6].tobytes(), np.int64, 3, 1):
        prepared.get(range(3), picked).wait()
        assert np.array_equal(pages[:3], expected[picked])
    with pytest.raises(telpher.InvalidError, match="3200000 bytes in 200000 descriptors"):
        prepared.put().wait()


def test_descriptors_are_numbered_span_after_span(agent):
    first, second, out = agent.register(b"abcdefgh"), agent.register(b"01234567"), agent.alloc(8, "write-only")
    side = [first.span(0, 1, count=2, stride=4), first.span(0, 1, count=0), second.ranges([6, 1], [2, 3]), first]
    assert [len(span) for span in side[:3]] == [2, 0, 2]
    agent.connect(agent.address).prepare(side, out.span(0, 7)).put([3, 1, 2, 0]).wait()
    assert bytes(out.memory()) == b"123e67a\0"


@pytest.mark.parametrize("seed", range(40))
def test_any_view_moves_in_row_major_order(agent, seed):
    random = np.random.default_rng(seed)
    base = np.arange(1, 1 + 4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
    cuts = [slice(None), slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(2, 3)]
    view = base[tuple(cuts[i] for i in random.integers(len(cuts), size=3))]
    view = view.transpose(random.permutation(3)) if seed % 2 else view
    region, out, endpoint = agent.register(base), agent.alloc(view.nbytes, "read-write"), agent.connect(agent.address)
    endpoint.put(region.span_of(view), out).wait()
    assert bytes(out.memory()) == view.tobytes()

    expected, rest = view.copy(), base.sum() - view.sum()
    view[...] = 0
    endpoint.get(region.span_of(view), out).wait()
    assert np.array_equal(view, expected)
    assert base.sum() == rest + expected.sum()


def test_a_view_takes_as_few_descriptors_as_it_can(agent):
    base = np.zeros((4, 5, 6), np.int16)
    region = agent.register(base)
    views = base[1:3], base[:, 1:3], base[:, :, :2], base[:, :2, :2], base[:0], base[2, None], base[1, 1, 1:2]
    assert [len(region.span_of(view)) for view in views] == [1, 4, 20, 8, 1, 1, 1]


def test_pytorch_tensors(need, agent, peer):
    torch = need("torch")
    layer = torch.randn(2, 8, 4, 16, dtype=torch.bfloat16, requires_grad=True)
    key = peer.offer(np.zeros(layer.nbytes, np.uint8))
    region, endpoint = agent.register(layer), agent.connect(peer.address)
    prepared = endpoint.prepare([region.pages(half) for half in layer], key.span(0, 128, count=16))
    prepared.put(torch.tensor([9, 2], dtype=torch.int32), torch.arange(4)[::2]).wait()
    endpoint.put(region.span_of(layer[:, 1, :, 3].T), key.span(128, 16)).wait()

    out = agent.alloc(layer.nbytes)
    endpoint.get(out, key).wait()
    pages = out.tensor(torch.bfloat16).view(16, 4, 16)
    assert torch.equal(pages[[0, 2]], torch.stack([layer[1, 1], layer[0, 2]]))
    assert torch.equal(pages[1, 0, :8].view(4, 2), layer[:, 1, :, 3].T)


def test_buffers_and_files(agent, tmp_path):
    endpoint, numbers, mapped = agent.connect(agent.address), array.array("i", [0, 0]), mmap.mmap(-1, 8)
    with (tmp_path / "file").open("w+b") as file:
        file.write(bytes(16))
        stored = agent.register_file(file, "read-write")
    endpoint.put(agent.register(b"contents"), stored.span(8)).wait()
    for buffer in numbers, mapped:
        with agent.register(buffer) as region:
            endpoint.get(region, stored.span(8)).wait()
        assert bytes(buffer) == b"contents"
    mapped.close()
    assert (tmp_path / "file").read_bytes() == bytes(8) + b"contents"


def test_flush_waits_for_dropped_requests_and_reports_a_failure_once(agent, peer):
    key, data = peer.offer(np.zeros(4096, np.uint8)), noise(4096)
    region, endpoint = agent.register(data), agent.connect(peer.address)
    for offset in range(0, 4096, 16):
        endpoint.put(region.span(offset, 16), key.span(offset, 16))
    agent.flush().wait()
    assert np.array_equal(peer("data"), data)
    endpoint.put(region, key.span(1, 4096))
    with pytest.raises(telpher.InvalidError, match="outside a region"):
        endpoint.flush().wait()
    endpoint.flush().wait()


def test_keys_and_addresses_as_text_and_pickles(agent):
    region = agent.alloc(24, "read-only")
    key, address = region.key, agent.address
    for value, text in (key, str(key)), (address, address.reveal()):
        assert {pickle.loads(pickle.dumps(value)), type(value)(text), type(value)(f"\ufeff{text}\r\n")} == {value}
    assert transfer.Key(str(key)).size == 24
    assert str(key) in repr(key)
    assert str(address).startswith("telpher://127.0.0.1:")
    secret = address.reveal().rpartition("/")[2]
    assert secret not in f"{address} {address!r} {agent!r}"
    for damaged in address.reveal()[:-2], address.reveal()[1:], address.reveal().encode(), str(address):
        with pytest.raises(telpher.InvalidError, match="address") as raised:
            agent.connect(damaged)
        assert secret[:20] not in str(raised.value)
    with pytest.raises(telpher.InvalidError, match="cut"):
        transfer.Key(str(key)[:-4])


def test_a_peer_that_restarts_with_its_secret(agent):
    secret, region = "sixteen bytes or more", agent.alloc(8)
    with Peer(secret=secret, listen=(host_port := f"127.0.0.1:{free_port()}")) as first:
        old = first.offer(noise(8))
        with pytest.raises(telpher.StaleError):
            agent.connect(host_port, secret=secret + "!")
        endpoint = agent.connect(host_port, secret=secret)
        endpoint.get(region, old).wait()
    with pytest.raises(telpher.UnreachableError):
        endpoint.get(region, old).wait()
    with Peer(secret=secret, listen=host_port) as second:
        assert second.address == first.address
        endpoint.get(region, second.offer(noise(8, seed=1))).wait()
        assert bytes(region.memory()) == noise(8, seed=1).tobytes()
        with pytest.raises(telpher.StaleError):
            endpoint.get(region, old).wait()


def test_a_demanded_path(agent, peer):
    key, region = peer.offer(noise(8)), agent.alloc(8)
    with pytest.raises(telpher.NoPathError, match="shm: "):
        agent.connect(peer.address, path="shm").get(region, key).wait()
    assert agent.connect(peer.address, path="tcp").route(region, peer.offer(noise(8), shared=True)).path == "tcp"


def test_ucx():
    try:
        agent = transfer.Agent(ucx=True)
    except telpher.NoPathError as error:
        if "ucx" in os.environ.get("TELPHER_REQUIRE", "").split(","):
            raise
        pytest.skip(f"no ucx: {error}")
    with agent, Peer(ucx=True) as peer:
        key, region, endpoint = peer.offer(noise(1 << 20)), agent.alloc(1 << 20), agent.connect(peer.address)
        assert endpoint.route(region, key).path == "ucx"
        endpoint.get(region, key).wait(PATIENCE)
        assert bytes(region.memory()) == noise(1 << 20).tobytes()
    source = """
        import socket
        agent, own = telpher.transfer.Agent(ucx=True), socket.create_server(("127.0.0.1", 0))
        region = agent.alloc(8, "read-write")
        with agent.connect(agent.address, path="ucx") as endpoint:
            endpoint.get(agent.alloc(8), region.key).wait()
            if os.fork() == 0:
                ports = {f"socket:[{line.split()[9]}]" for line in open("/proc/self/net/tcp")}
                links = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
                print([int(fd) == own.fileno() for fd in links if os.path.basename(links[fd]) in ports], flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_python(source, PYTHONWARNINGS="ignore").stdout == "[True]\n", "a forked child keeps only its own port"


def test_another_user_gets_no_more_than_a_regions_access(agent, peer):
    if os.geteuid() != 0:
        missing("root", "only root can run a peer as another user")
    peer("__import__('os').setuid(12345)")
    local, chosen = agent.register(b"12345678"), agent.connect(peer.address)
    for access, path in {"read-only": "shm", "read-write": "shm", "write-only": "tcp"}.items():
        key = peer("(region := agent.alloc(8, access)).key", access=access)
        route = chosen.route(local, key)
        assert (route.path, "another user" in route.reason) == (path, path == "tcp")
    chosen.put(local, key).wait()
    assert peer("bytes(region.memory())") == b"12345678"
    with pytest.raises(telpher.NoPathError, match="another user"):
        agent.connect(peer.address, path="shm").route(local, key)
    address = peer("(trusting := type(agent)(trust_other_users=True)).address")
    assert agent.connect(address).route(local, peer("(region := trusting.alloc(8, 'write-only')).key")).path == "shm"


def test_regions_of_no_bytes(agent, peer):
    endpoint, key = agent.connect(peer.address), peer.offer(noise(0))
    allocated = agent.alloc(0)
    assert bytes(allocated.memory()) == b""
    for region in allocated, agent.register(b""), agent.register(np.zeros((4, 0))):
        with region:
            assert region.size == transfer.Key(str(region.key)).size == 0
            endpoint.put(region, key, notify=b"nothing").wait()
            assert peer("agent.receive(60)").data == b"nothing"


def test_a_copy_that_ends_within_its_post_takes_no_handle(agent, peer):
    data, key = np.zeros(8, np.uint8), peer.offer(noise(8), shared=True)
    region, endpoint = agent.register(data), agent.connect(peer.address)
    whole = endpoint.prepare(region, key)
    before = endpoint.flush()._handle
    requests = [whole.get(), endpoint.get(region, key), whole.put(timeout=PATIENCE)]
    assert endpoint.flush()._handle == before + 1
    assert np.array_equal(data, noise(8))
    assert len(set(requests)) == 3
    assert {(request.cancel(), request.poll(), request.wait()) for request in requests} == {(None, True, None)}
