import gc
import pickle
import subprocess
import sys
import textwrap
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
from peer import noise
from support import PATIENCE, eventually, interrupted, run_python

import telpher
from telpher import transfer


def owning(size):
    data = noise(size).copy()
    return data, weakref.ref(data)


def mappings():
    return Path("/proc/self/maps").read_text().count("telpher-region")


@pytest.mark.parametrize("listed", [False, True])
def test_dropping_everything_neither_frees_the_tensor_nor_ends_the_request(peer, listed):
    (data, alive), key = owning(32 << 20), peer.offer(np.zeros(32 << 20, np.uint8))
    agent = transfer.Agent(silence=PATIENCE)
    region, endpoint = agent.register(data), agent.connect(peer.address)
    put = endpoint.prepare(region, key).put if listed else partial(endpoint.put, region.key.span(), key)
    with peer.paused():
        cycle = [put(notify=b"done"), agent]
        cycle.append(cycle)
        del data, agent, region, endpoint, put, cycle
        gc.collect()
        time.sleep(0.2)
        assert alive() is not None
    assert peer("agent.receive(60)").data == b"done"
    assert peer("np.array_equal(data, noise(32 << 20))")
    eventually(lambda: alive() is None)


def test_a_dropped_region_is_stale_before_its_tensor_goes(agent, peer):
    data, alive = owning(8)
    key = agent.register(data, "read-write").key
    del data
    eventually(lambda: alive() is None)
    with pytest.raises(telpher.StaleError):
        peer("agent.connect(address).put(agent.alloc(8), key).wait()", address=agent.address, key=key)


def test_a_list_and_a_request_keep_a_remote_region_that_is_this_processs(agent):
    source, endpoint = agent.register(noise(32 << 20)), agent.connect(agent.address, path="tcp")
    first, second = np.zeros((2, source.size), np.uint8)
    whole = endpoint.prepare(source, agent.register(second, "write-only"))
    endpoint.put(source, agent.register(first, "write-only")).wait()
    whole.put().wait()
    assert np.array_equal(first, noise(source.size))
    assert np.array_equal(second, first)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_file_that_only_the_call_refers_to_is_still_open_when_it_is_registered(agent, tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    region = agent.register_file((tmp_path / "file").open("rb"))
    assert region.size == 3


def test_a_refused_buffer_is_let_go_without_the_cycle_collector(agent):
    buffer = bytearray(8)
    agent.close()
    gc.disable()
    try:
        with suppress(telpher.ClosedError):
            agent.register(buffer)
        buffer.clear()
    finally:
        gc.enable()


def test_dropped_requests_that_wait_for_a_peer_hold_up_no_region(peer):
    (data, alive), key = owning(8), peer.offer(noise(8))
    with transfer.Agent(silence=10 * PATIENCE, timeout=10 * PATIENCE) as agent:
        region, endpoint = agent.register(noise(8)), agent.connect(peer.address)
        with peer.paused():
            for _ in range(2000):
                endpoint.put(region, key)
            agent.register(data)
            del data
            eventually(lambda: alive() is None)
        endpoint.flush().wait()


def test_a_registered_buffer_cannot_be_resized(agent):
    buffer = bytearray(8)
    with agent.register(buffer), pytest.raises(BufferError):
        buffer.clear()
    buffer.clear()


@pytest.mark.parametrize("end", ["close", "close the agent", "drop"])
def test_views_of_shared_memory_outlive_their_region(end):
    eventually(lambda: gc.collect() >= 0 and mappings() == 0)
    agent = transfer.Agent()
    region = agent.alloc(5000)
    view = np.frombuffer(region.memory(), np.uint8)[4096:]
    view[:] = 7
    if end != "drop":
        (region if end == "close" else agent).close()
    del region, agent
    eventually(lambda: mappings() == 1)
    view += 1
    assert (view == 8).all()
    del view
    assert mappings() == 0


@pytest.fixture
def mapped_by_peer(agent, peer):
    regions = [agent.alloc(8, "read-write")]
    source = "(endpoint := agent.connect(address)).route(local := agent.alloc(8), key).path"
    assert peer(source, address=agent.address, key=regions[0].key) == "shm"
    return regions


def test_close_names_a_stopped_peer_and_can_be_tried_again(peer, mapped_by_peer):
    [region] = mapped_by_peer
    with peer.paused(), pytest.raises(telpher.DeadlineError, match='peer "peer" over shm'):
        region.close(timeout=0.05)
    region.close()
    region.close()
    with pytest.raises(telpher.StaleError):
        peer("endpoint.put(local, key).wait()")


def test_an_agent_gives_up_on_a_stopped_peer_and_says_so(peer):
    source = """
        agent = telpher.transfer.Agent()
        region = agent.alloc(8, "read-write")
        print(agent.address.reveal(), region.key, flush=True)
        sys.stdin.readline()
        for close in agent.close, region.close:
            try:
                close(timeout=0.05)
            except telpher.Error as error:
                print(type(error).__name__)
        del agent, region, close
    """
    command = [sys.executable, "-c", "import sys, telpher" + textwrap.dedent(source)]
    with subprocess.Popen(command, text=True, stdin=PIPE, stdout=PIPE, stderr=PIPE) as target:
        address, key = target.stdout.readline().split()
        peer("(endpoint := agent.connect(address)).route(agent.alloc(8), transfer.Key(key))", address=address, key=key)
        with peer.paused():
            printed, logged = target.communicate("\n", PATIENCE)
    assert printed.split() == ["UnreachableError"] * 2
    assert logged.count("may still write to the region") == 1


def test_a_region_that_waits_for_a_peer_holds_up_no_other(agent, peer, mapped_by_peer):
    data, alive = owning(8)
    with peer.paused():
        mapped_by_peer.clear()
        agent.register(data)
        del data
        eventually(lambda: alive() is None)
        assert mappings() > 0
    eventually(lambda: gc.collect() >= 0 and mappings() == 0)


@pytest.mark.parametrize(
    ("end", "error"),
    [
        ("cancel", telpher.CancelledError),
        ("deadline", telpher.DeadlineError),
        ("kill", telpher.UnreachableError),
        ("close the region", telpher.ClosedError),
        ("close the agent", telpher.ClosedError),
    ],
)
def test_how_a_request_to_a_stopped_peer_ends(agent, peer, end, error):
    data, key = np.zeros(1 << 20, np.uint8), peer.offer(noise(1 << 20))
    region, endpoint = agent.register(data), agent.connect(peer.address, path="tcp")
    endpoint.get(region, key).wait()
    data[:] = 0
    with peer.paused():
        request = endpoint.get(region, key, timeout=1 if end == "deadline" else None)
        assert not request.poll()
        with pytest.raises(TimeoutError):
            request.wait(0.01)
        ends = {"cancel": request.cancel, "kill": peer.kill, "close the region": region.close}
        (ends | {"close the agent": agent.close, "deadline": lambda: None})[end]()
        for ended in partial(request.wait, PATIENCE), request.poll:
            with pytest.raises(error):
                ended()
    time.sleep(0.1)
    assert not data.any(), "the answer was written after the request had ended"


@pytest.mark.parametrize("what", ["request", "receive", "connect", "prepare", "close"])
def test_ctrl_c_ends_a_wait(agent, peer, mapped_by_peer, what):
    [region], key, endpoint = mapped_by_peer, peer.offer(noise(8)), agent.connect(peer.address)
    with peer.paused():
        waits = {
            "request": lambda: endpoint.get(region, key).wait(),
            "receive": agent.receive,
            "connect": partial(agent.connect, peer.address),
            "prepare": partial(endpoint.prepare, region, key),
            "close": region.close,
        }
        with interrupted():
            waits[what]()
    region.close()


def test_an_exit_with_requests_in_flight(peer):
    source = """
        from telpher import transfer
        agent = transfer.Agent()
        region, endpoint = agent.register(np.zeros(1 << 24, np.uint8), "read-write"), agent.connect(sys.argv[1])
        view, key = agent.alloc(8).memory(), transfer.Key(sys.argv[2])
        kept = [endpoint.get(region, key) for _ in range(20)][::2]
    """
    key = peer.offer(noise(1 << 24))
    assert run_python(source, peer.address.reveal(), key, PYTHONDEVMODE="1").stderr == ""


def test_passing_keys_on_does_not_rule_out_a_fork(agent):
    source = """
        import pickle
        address, span = pickle.loads(bytes.fromhex(sys.argv[1]))
        if os.fork() == 0:
            agent = telpher.transfer.Agent()
            endpoint, region = agent.connect(address), agent.alloc(2)
            endpoint.get(region, span).wait()
            print(bytes(region.memory()), flush=True)
            if os.fork() == 0:
                for call in agent.close, region.close, endpoint.flush, agent.receive:
                    try:
                        call()
                    except telpher.ForkError:
                        print("refused")
                sys.exit()
        assert os.wait()[1] == 0
    """
    region = agent.register(b"abcd", "read-only")
    sent = pickle.dumps((agent.address, region.ranges([3, 1], 1))).hex()
    done = run_python(source, sent, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (done.stdout.split(), done.stderr) == (["b'db'"] + ["refused"] * 4, "")


def test_a_forked_child_keeps_no_port_and_no_mapping(agent):
    source = """
        import os, sys, telpher
        agent = telpher.transfer.Agent(listen="127.0.0.1:0")
        local, viewed = agent.alloc(8), agent.alloc(8).memory()
        viewed[0] = 7
        endpoint, tcp = agent.connect(sys.argv[1]), agent.connect(sys.argv[1], path="tcp")
        assert endpoint.route(local, key := telpher.transfer.Key(sys.argv[2])).path == "shm"
        tcp.get(local, key).wait()
        if os.fork() == 0:
            links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd") if int(fd) > 2]
            kept = [link for link in links if "socket:" in link or "memfd:" in link]
            mapped = open("/proc/self/maps").read().count("telpher-region")
            print(str(agent.address).removeprefix("telpher://"), len(kept), mapped, viewed[0], flush=True)
        sys.stdin.read()
    """
    region = agent.alloc(8, "read-write")
    command = [sys.executable, "-Wignore", "-c", textwrap.dedent(source), agent.address.reveal(), str(region.key)]
    with subprocess.Popen(command, text=True, stdin=PIPE, stdout=PIPE, stderr=PIPE) as parent:
        listen, *inherited = parent.stdout.readline().split()
        parent.kill()
        parent.wait()
        assert inherited == ["0", "1", "7"], "descriptors, mappings, and a byte of the view"
        region.close(timeout=PATIENCE)
        transfer.Agent(listen=listen).close()
