import pytest
from support import attach, chunks, run_python

import telpher

BUSY_CYCLES = 500_000_000


@pytest.fixture
def torch(need):
    return need("cuda")


@pytest.fixture
def attached(torch, ram_cache):
    pages = torch.zeros(16, 4096, dtype=torch.uint8, device="cuda")
    _, worker = attach(ram_cache, pages)
    worker.wait_ready()
    worker.load([], stream=torch.cuda.Stream()).wait()  # The worker must not stay with the stream it saw last.
    # The first launch of a kernel waits for the whole GPU, which would order everything.
    torch.cuda._sleep(1)
    pages[:4].fill_(0)
    torch.cuda.synchronize()
    return pages, worker


@pytest.mark.parametrize("how", ["default stream", "current side stream", "named side stream"])
def test_a_store_follows_its_stream(torch, attached, how):
    pages, worker = attached
    stream = torch.cuda.default_stream() if how == "default stream" else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        pages[:4].fill_(7)
    with torch.cuda.stream(None if how == "named side stream" else stream):
        job = worker.store(chunks(range(4)), stream=stream if how == "named side stream" else None)
    assert not stream.query(), "submitting waited for the GPU"
    job.wait()
    worker.load(chunks(range(4, 8))).wait()
    assert (pages[4:8] == 7).all()


def test_a_load_follows_the_last_use_of_its_blocks(torch, attached):
    pages, worker = attached
    worker.store(chunks(range(4))).wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        pages[4:8].fill_(7)
        worker.load(chunks(range(4, 8))).wait()
    torch.cuda.synchronize()
    assert not pages.any()


def test_a_job_does_not_wait_for_other_streams(torch, attached):
    _, worker = attached
    busy = torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(BUSY_CYCLES)
    worker.store(chunks(range(4))).wait()
    assert not busy.query()


def test_a_job_may_follow_no_stream(torch, attached):
    _, worker = attached
    torch.cuda._sleep(BUSY_CYCLES)
    worker.store(chunks(range(4)), stream=False).wait()
    worker.load(chunks(range(4, 8)), by_layer=True, stream=False).wait()
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("how", ["default stream", "current side stream", "named side stream"])
def test_a_stream_waits_for_each_layer(torch, ram_cache, how):
    layers = torch.randint(1, 256, (8, 32, 128 << 10), dtype=torch.uint8, device="cuda")
    _, worker = attach(ram_cache, *layers)
    worker.store(chunks(range(16)), wait=True).wait()
    seen = torch.zeros_like(layers[:, :16])
    torch.cuda.synchronize()
    stream = torch.cuda.default_stream() if how == "default stream" else torch.cuda.Stream()
    job = worker.load(chunks(range(16, 32)), by_layer=True)
    for number, layer in enumerate(layers):
        with torch.cuda.stream(None if how == "named side stream" else stream):
            job.wait_layer(number, stream=stream if how == "named side stream" else None)
        with torch.cuda.stream(stream):
            seen[number].copy_(layer[16:])
    job.wait()
    torch.cuda.synchronize()
    assert torch.equal(seen, layers[:, :16])


def test_a_job_behind_a_busy_stream_can_be_cancelled(torch, attached):
    _, worker = attached
    torch.cuda._sleep(BUSY_CYCLES)
    job = worker.store(chunks(range(4)))
    job.cancel()
    with pytest.raises(telpher.CancelledError):
        job.wait()


def test_tensors_on_two_devices_are_refused(torch, ram_cache):
    with pytest.raises(telpher.InvalidError, match="tensor 1 of group 0 is on host, and the first tensor on cuda:0"):
        attach(ram_cache, torch.zeros(8, 8, device="cuda"), torch.zeros(8, 8))


@pytest.mark.usefixtures("torch")
def test_expandable_segments_and_an_exit_with_a_job_running():
    source = f"""
        import torch
        cache = telpher.Cache(ram_bytes=512 << 20)
        # Small pages are packed and large ones copied straight. Both cross the allocator's 20 MiB mappings.
        for blocks, page_bytes in (4096, 24 << 10), (32, 3 << 20):
            pages = torch.randint(256, (blocks, page_bytes), dtype=torch.uint8, device="cuda")
            assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            _, worker = attach(cache, pages)
            expected = pages.flip(0)
            worker.store(chunks(range(blocks)), wait=True).wait()
            worker.load(chunks(range(blocks)[::-1])).wait()
            print(torch.equal(pages, expected))
        torch.cuda._sleep({BUSY_CYCLES})
        worker.load(chunks(range(blocks)))
    """
    done = run_python(source, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert done.stdout == "True\nTrue\n"
    assert "closing" not in done.stderr
