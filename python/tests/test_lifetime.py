import copy
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import RAM_BYTES, attach, chunks, eventually, identity, interrupted, keys, random_pages, run_python

import telpher


def owning_pages():
    """Views keep the array that owns the memory, so only that one shows whether the memory lives."""
    return random_pages().copy()


def test_dropping_everything_neither_frees_the_tensor_nor_ends_the_job(ram_server):
    pages = owning_pages()
    alive = weakref.ref(pages)
    cache = telpher.Cache(server=ram_server.socket)
    worker = attach(cache, pages)[1]
    with ram_server.paused():
        cycle = [worker.store(chunks(range(8))), worker, cache]
        cycle.append(cycle)
        del pages, cache, worker, cycle
        gc.collect()
        time.sleep(0.1)
        assert alive() is not None
    eventually(lambda: alive() is None)

    with telpher.Cache(server=ram_server.socket) as cache:
        eventually(lambda: cache.stats().clients == 1)
        pages = np.zeros_like(random_pages())
        attach(cache, pages)[1].load(chunks(range(8))).wait()
        assert np.array_equal(pages[:8], random_pages()[:8])


def test_closing_a_worker_lets_go_of_its_tensors(ram_cache):
    pages = owning_pages()
    alive = weakref.ref(pages)
    _, worker = attach(ram_cache, pages)
    job = worker.store(chunks(range(8)))
    del pages
    assert alive() is not None
    worker.close()
    assert job.poll() is not None
    assert alive() is None


def test_a_job_has_one_owner(ram_cache):
    job = attach(ram_cache, random_pages())[1].store(chunks(range(4)))
    with pytest.raises(telpher.InvalidError, match="a Job cannot be copied"):
        copy.copy(job)
    assert len(job.wait()) == 1


def test_a_timeout_leaves_the_job_running_and_cancel_ends_it(ram_server):
    with telpher.Cache(server=ram_server.socket) as cache:
        with ram_server.paused():
            job = attach(cache, random_pages())[1].store(chunks(range(4)))
            for wait in job.wait, cache.flush:
                with pytest.raises(TimeoutError):
                    wait(timeout=0.01)
            assert job.poll() is None
            job.cancel()
        with pytest.raises(telpher.CancelledError):
            job.wait()


@pytest.mark.parametrize(("of_cache", "of_close"), [(0.01, None), (600, 0.01)])
def test_close_has_a_deadline(ram_server, of_cache, of_close):
    cache = telpher.Cache(server=ram_server.socket, timeout=of_cache)
    with ram_server.paused(), pytest.raises(telpher.DeadlineError):
        cache.close(timeout=of_close)


@pytest.mark.parametrize("what", ["job", "flush", "events", "close", "open"])
def test_ctrl_c_ends_a_wait(ram_server, what):
    with telpher.Cache(server=ram_server.socket, timeout=600) as cache:
        namespace, worker = attach(cache, random_pages())
        events = namespace.subscribe()
        with ram_server.paused():
            job = worker.store(chunks(range(4)))
            waits = {"job": job.wait, "flush": cache.flush, "events": events.next, "close": cache.close}
            wait = waits.get(what, partial(telpher.Cache, server=ram_server.socket))
            with interrupted():
                wait()
            assert what == "close" or job.poll() is None


def test_calls_that_keep_the_gil_return_while_a_close_is_stuck(ram_server):
    cache = telpher.Cache(server=ram_server.socket, timeout=600)
    _, worker = attach(cache, random_pages())
    prompt = chunks(range(32))
    with ThreadPoolExecutor() as threads, ram_server.paused():
        jobs = [worker.store(prompt) for _ in range(1000)]  # More than the socket holds.
        closings = [threads.submit(cache.close) for _ in range(2)]

        def refused():
            try:
                worker.load([])
            except telpher.ClosedError:
                return True
            return False

        eventually(refused)
        assert jobs[0].poll() is None
        jobs[0].cancel()
        assert not any(closing.done() for closing in closings)
    assert [closing.exception() for closing in closings] == [None, None]
    assert all(job.poll() is not None for job in jobs)


def test_threads_share_a_worker(ram_cache):
    pages = random_pages(8 + 8 * 4)
    _, worker = attach(ram_cache, pages)
    worker.store(chunks(range(8))).wait()

    def load(first):
        for _ in range(100):
            pages[first : first + 8] = 0
            worker.load(chunks(range(first, first + 8))).wait()
            assert np.array_equal(pages[first : first + 8], pages[:8])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(load, range(8, 40, 8)))


def test_an_exit_without_close_finishes_the_stores(tmp_path):
    source = """
        cache = telpher.Cache(dirs=sys.argv[1], ram_bytes=RAM_BYTES)
        namespace, worker = attach(cache, random_pages(256, 65536))
        events, match = namespace.subscribe(), namespace.lookup(keys(1), hold=60)
        worker.store(chunks(range(256)), wait=True)
    """
    assert run_python(source, tmp_path, PYTHONDEVMODE="1").stderr == ""
    with telpher.Cache(dirs=tmp_path, ram_bytes=RAM_BYTES) as cache:
        assert cache.namespace(identity(random_pages(1, 65536))).lookup(keys(64)).prefix == 64


def test_a_child_forked_before_first_use_works():
    source = """
        pid = os.fork()
        with telpher.Cache(ram_bytes=RAM_BYTES) as cache:
            attach(cache, random_pages())[1].store(chunks(range(8))).wait()
            if pid:
                assert os.waitpid(pid, 0)[1] == 0
            print(cache.stats().chunks)
    """
    assert run_python(source).stdout == "2\n2\n"


def test_a_child_forked_later_gets_an_error_and_exits_cleanly():
    source = """
        import gc
        cache = telpher.Cache(ram_bytes=RAM_BYTES)
        namespace, worker = attach(cache, random_pages())
        job = worker.store(chunks(range(8)))
        job.wait()
        if os.fork() == 0:
            for call in telpher.Cache, job.poll, cache.close, lambda: namespace.lookup([]), lambda: worker.load([]):
                try:
                    call()
                except telpher.ForkError as error:
                    print("spawn" in str(error))
            del call, job, worker, namespace
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        print(namespace.lookup(keys(2)).prefix)
    """
    done = run_python(source, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (done.stdout.split(), done.stderr) == (["True"] * 5 + ["2"], "")


@pytest.mark.parametrize("make", ["Cache(ram_bytes=RAM_BYTES)", "transfer.Agent()"])
def test_changes_to_the_environment_are_seen(make):
    source = f"""
        for change in lambda: os.environ.update(TELPHER_LOG="later"), lambda: os.environ.pop("TELPHER_LOG"):
            change()
            try:
                print(telpher.{make}.close())
            except telpher.InvalidError as error:
                print("later" in str(error))
    """
    assert run_python(source, TELPHER_LOG="first").stdout == "True\nNone\n"


def test_a_forked_child_keeps_no_arena_no_connection_and_no_lock(tmp_path, ram_server):
    source = """
        own = telpher.Cache(ram_bytes=RAM_BYTES, dirs=sys.argv[1])
        client = telpher.Cache(server=sys.argv[2])
        attach(client, random_pages())[1].store(chunks(range(8))).wait()
        if os.fork() == 0:
            links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd") if int(fd) > 2]
            print([link for link in links if "socket:" in link or "memfd:" in link or link == sys.argv[1]])
            print(open("/proc/self/maps").read().count("telpher-arena"))
            sys.exit()
        assert os.wait()[1] == 0
    """
    done = run_python(source, tmp_path, ram_server.socket, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert done.stdout.split() == ["[]", "0"]
