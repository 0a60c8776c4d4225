import threading

import numpy as np
import pytest
from support import attach, chunks, identity, random_pages

import telpher


def test_a_layer_is_there_once_it_has_been_waited_for(ram_cache):
    tensors, layers = [random_pages(page_bytes=64 << 10) + np.uint8(i) for i in range(4)], [2, 0, 1, 0]
    worker = ram_cache.namespace(identity(*tensors)).attach(tensors, layers=[layers])
    worker.store(chunks(range(16))).wait()
    job = worker.load(chunks(range(16, 32)), by_layer=True, stream=False)
    for wanted in range(3):
        job.wait_layer(wanted)
        for tensor, layer in zip(tensors, layers, strict=True):
            assert layer > wanted or np.array_equal(tensor[:16], tensor[16:])
    job.wait()
    job.wait_layer(100, timeout=0)


def test_a_chunk_that_fails_holds_no_layer_up(ram_cache):
    pages = random_pages()
    _, worker = attach(ram_cache, pages)
    worker.store(chunks(range(4))).wait()
    job = worker.load(chunks(range(8, 16)), by_layer=True)
    job.wait_layer(0)
    assert np.array_equal(pages[:4], pages[8:12])
    assert [type(result.error) for result in job.wait(check=False)] == [type(None), telpher.NotFoundError]


def test_waiting_for_a_layer_times_out_and_lets_other_threads_run(ram_server):
    pages = random_pages()
    with telpher.Cache(server=ram_server.socket) as cache:
        _, worker = attach(cache, pages)
        worker.store(chunks(range(4))).wait()
        with ram_server.paused():
            job = worker.load(chunks(range(4, 8)), by_layer=True)
            waiter = threading.Thread(target=job.wait_layer, args=(0,))
            waiter.start()
            with pytest.raises(TimeoutError, match="layer 0"):
                job.wait_layer(0, timeout=0.05)
            assert waiter.is_alive()
        waiter.join()
        assert np.array_equal(pages[:4], pages[4:8])


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([0, 1], "a list of numbers for each group"),
        ([[0]], r"lists of \[1\] numbers, and the groups have \[2\] tensors"),
        ([[0, -1]], "layer -1"),
        ([[0, "1"]], "want an integer"),
        ([[0, 1 << 32]], "out of range"),
    ],
)
def test_layers_that_do_not_fit_are_refused(ram_cache, layers, cause):
    tensors = [random_pages(), random_pages()]
    with pytest.raises(telpher.InvalidError, match=cause):
        ram_cache.namespace(identity(*tensors)).attach(tensors, layers=layers)


def test_only_a_load_has_layers(ram_cache):
    _, worker = attach(ram_cache, random_pages())
    with pytest.raises(telpher.InvalidError, match="is for loads"):
        worker.store(chunks(range(4))).wait_layer(0)
    for layer in -1, 1 << 32, "0":
        with pytest.raises(telpher.InvalidError, match="layer"):
            worker.load([]).wait_layer(layer)
