import pytest
from peer import Peer
from test_cuda import BUSY_CYCLES

import telpher
from telpher import transfer

SHAPE = 256, 4096
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture(scope="module")
def torch(need):
    return need("cuda")


@pytest.fixture(scope="module")
def agent(torch):
    with transfer.Agent() as agent:
        yield agent


@pytest.fixture(scope="module", params=["cuda-ipc", "tcp"])
def target(torch, request):
    """The peer's pages are inside a larger allocation of PyTorch's, and page i is filled with i."""
    with Peer(EXPANDABLE if request.param == "tcp" else None) as peer:
        peer("(pages := (torch := __import__('torch')).zeros(300, 4096, device='cuda').byte()[7:263]) is None")
        peer.path, peer.pages = request.param, peer("(region := agent.register(pages, 'read-write')).pages()")
        yield peer


@pytest.fixture
def local(torch, agent, target):
    target("pages.copy_(torch.arange(256)[:, None]).sum().item()")
    pages = torch.zeros(SHAPE, dtype=torch.uint8, device="cuda")
    with agent.register(pages) as region, agent.connect(target.address) as endpoint:
        # The first launch of a kernel waits for the whole GPU, which would order everything.
        endpoint.get(region, target.pages).wait()
        torch.cuda._sleep(1)
        pages.clone().fill_(0)
        pages.fill_(0)
        torch.cuda.synchronize()
        yield pages, region, endpoint


def contents(target):
    """Returns the value that fills each of the peer's pages."""
    low, high = target("[extreme.tolist() for extreme in pages.aminmax(dim=1)]")
    assert low == high
    return low


def test_pages_by_index_and_a_view(torch, target, local):
    pages, region, endpoint = local
    assert endpoint.route(region, target.pages.key).path == target.path
    order = torch.randperm(256, device="cuda")
    prepared = endpoint.prepare(region.pages(), target.pages)
    prepared.get(None, order).wait()
    assert torch.equal(pages, order[:, None].expand(SHAPE).byte())
    prepared.put(notify=b"all").wait()
    assert target("agent.receive(0)").data == b"all"
    assert contents(target) == order.tolist()

    pages.zero_()
    endpoint.get(region.span_of(pages[:4, 1:1025]), target.pages.key.span(0, 1024, count=4, stride=4096)).wait()
    assert torch.equal(pages[:4, 1:1025], order[:4, None].expand(4, 1024).byte())
    assert pages.sum() == 1024 * order[:4].sum()
    assert endpoint.fetch_add(target.pages.key, 0, 1).wait() == 0x0101010101010101 * int(order[0])


def test_indices_on_the_gpu_follow_their_stream_and_are_the_callers_again(torch, target, local):
    pages, region, endpoint = local
    prepared, order = endpoint.prepare(region.pages(), target.pages), torch.randperm(256)
    wanted, picked = order.cuda(), torch.zeros(256, dtype=torch.int64, device="cuda")
    for dtype in torch.int64, torch.int32:
        prepared.get(None, picked.fill_(0).to(dtype)).wait()  # which loads the kernels
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        request = prepared.get(None, picked.copy_(wanted))
        picked.fill_(0)
    assert not stream.query(), "posting waited for the GPU"
    request.wait()
    assert pages[:, -1].tolist() == order.tolist()
    prepared.put(wanted.int().flip(0)[::2], order[:128]).wait()
    expected = torch.arange(256).index_copy(0, order[:128], order[order.flip(0)[::2]])
    assert contents(target) == expected.tolist()
    wanted[-1] = 256
    with pytest.raises(telpher.InvalidError, match="remote index 255"):
        prepared.put(None, wanted).wait()
    assert contents(target) == expected.tolist()


def test_the_route_says_why_and_a_demand_is_kept(agent, target, local):
    _, region, endpoint = local
    demanding = agent.connect(target.address, path="cuda-ipc")
    if target.path == "cuda-ipc":
        demanding.put(region, target.pages).wait()
        assert contents(target) == [0] * 256
        return
    print(reason := endpoint.route(region, target.pages.key).reason)
    assert "expandable_segments" in reason.partition("cuda-ipc: ")[2]
    with pytest.raises(telpher.NoPathError, match="expandable_segments"):
        demanding.put(region, target.pages).wait()
    assert contents(target) == list(range(256))


@pytest.mark.parametrize("how", ["default stream", "current side stream", "named side stream"])
def test_a_put_follows_its_stream_and_a_flush_the_put(torch, target, local, how):
    pages, region, endpoint = local
    stream = torch.cuda.default_stream() if how == "default stream" else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        pages.fill_(7)
    with torch.cuda.stream(None if how == "named side stream" else stream):
        endpoint.put(region, target.pages, stream=stream if how == "named side stream" else None)
    assert not stream.query(), "posting waited for the GPU"
    endpoint.flush().wait()
    assert contents(target) == [7] * 256


def test_a_get_follows_the_last_reader_of_its_destination(torch, target, local):
    pages, region, endpoint = local
    prepared, before = endpoint.prepare(region, target.pages), torch.ones_like(pages)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        before.copy_(pages)
        prepared.get().wait()
    torch.cuda.synchronize()
    assert not before.any()
    assert pages[:, 0].tolist() == list(range(256))


def test_a_request_need_not_wait_for_a_busy_stream(torch, target, local):
    _, region, endpoint = local
    with torch.cuda.stream(busy := torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        held = endpoint.put(region, target.pages, timeout=0.01)
        endpoint.get(region, target.pages, stream=False).wait()
    with pytest.raises(telpher.DeadlineError):
        held.wait()
    assert not busy.query()
    busy.synchronize()
    assert contents(target) == list(range(256))


def test_from_the_gpu_to_a_file_and_to_pinned_memory(torch, agent, tmp_path):
    tensor, pinned = torch.randn(1 << 20, device="cuda"), torch.zeros(1 << 20).pin_memory()
    endpoint = agent.connect(agent.address)
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(tensor.nbytes)
        stored = agent.register_file(file, "read-write")
    endpoint.put(agent.register(tensor), stored).wait()
    endpoint.get(agent.register(pinned), stored).wait()
    assert torch.equal(pinned, tensor.cpu())
