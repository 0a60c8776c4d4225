import operator
import re
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import attach, chunks, identity, random_pages, run_python

import telpher
from telpher import _fixed

SOURCES, TARGETS = [3, 0, 6, 1, 9, 4, 2, 7], [15, 8, 12, 5, 10, 14, 11, 13]

# Each cuts the attached tensors from a pool of shape (16, 2, 16, 4, 8).
VIEWS = {
    "whole": lambda pool: [pool],
    "keys and values apart": lambda pool: [pool[:, 0], pool[:, 1]],
    "values only": lambda pool: [pool[:, 1]],
    "halves first": lambda pool: list(pool.reshape(2, 16, 16, 4, 8)),
    "one layer of a cross-layer page": lambda pool: [pool[:, 1, 5]],
    "heads before tokens": lambda pool: [pool.swapaxes(2, 3)],
    "unaligned": lambda pool: [pool.reshape(16, -1)[:, 3:10]],
    "one element": lambda pool: [pool[:, 0, 0, 0, 1]],
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request, need):
    return need("cuda" if request.param == "cuda" else "torch").device(request.param)


def round_trip(cache, *tensors):
    with attach(cache, *tensors)[1] as worker:
        worker.store(chunks(SOURCES)).wait()
        worker.load(chunks(TARGETS)).wait()


def expected_bytes(raw, item_bytes, view):
    expected = raw.copy()
    for tensor in view(expected.view(f"u{item_bytes}").reshape(16, 2, 16, 4, 8)):
        tensor[TARGETS] = tensor[SOURCES]
    assert not np.array_equal(expected, raw)
    return expected


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_numpy_views(ram_cache, view):
    raw = random_pages(16, 2048)
    expected = expected_bytes(raw, 2, view)
    round_trip(ram_cache, *view(raw.view(np.float16).reshape(16, 2, 16, 4, 8)))
    assert np.array_equal(raw, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_torch_views(ram_cache, need, device, view, dtype):
    torch = need("torch")
    dtype = getattr(torch, dtype)
    raw = random_pages(16, 1024 * dtype.itemsize)
    pool = torch.tensor(raw, device=device)
    round_trip(ram_cache, *view(pool.view(dtype).reshape(16, 2, 16, 4, 8)))
    assert np.array_equal(pool.cpu().numpy(), expected_bytes(raw, dtype.itemsize, view))


def test_memory_outlives_a_tensor_that_is_pointed_elsewhere(ram_cache, need, device):
    torch = need("torch")
    tensor = torch.tensor(random_pages(), device=device)
    _, worker = attach(ram_cache, tensor)
    tensor.set_()
    recycled = [torch.zeros(32, 256, dtype=torch.uint8, device=device) for _ in range(8)]
    worker.store(chunks(range(4))).wait()
    attach(ram_cache, recycled[0])[1].load(chunks(range(4))).wait()
    assert np.array_equal(recycled[0][:4].cpu().numpy(), random_pages()[:4])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (random_pages(8, 512)[:, ::2], "its pages are not dense"),
        (random_pages(16, 128).reshape(2, 8, 128).swapaxes(0, 1), "its pages are not dense"),
        (random_pages()[:, ::-1], "its pages are not dense"),
        (random_pages()[::-1], "run backwards"),
        (np.lib.stride_tricks.as_strided(random_pages(), (8, 256), (128, 1)), "overlap"),
        (np.frombuffer(bytes(2048), np.uint8).reshape(8, 256), "is read-only"),
        (np.empty((8, 32), object), "holds Python objects"),
        (random_pages(0), "shape (0, 256)"),
        (random_pages(8, 128), "pages of 128 bytes, and the identity says 256"),
        (bytearray(256), "is a bytearray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_tensor_is_refused_by_name(ram_cache, tensor, message):
    namespace = ram_cache.namespace(identity(random_pages(), random_pages()))
    with pytest.raises(telpher.InvalidError, match=r"tensor 'layers\.1' of group 0 .*" + re.escape(message)):
        namespace.attach({"layers.0": random_pages(), "layers.1": tensor})


def test_unfit_torch_tensors(need, device):
    torch = need("torch")
    with pytest.raises(telpher.InvalidError, match="not dense"):
        telpher.page_bytes(torch.zeros(2, 8, 16, device=device).transpose(0, 1))
    with pytest.raises(telpher.InvalidError, match="on meta"):
        telpher.page_bytes(torch.zeros(8, 16, device="meta"))


def test_the_lists_have_to_match_the_identity(ram_cache):
    pages = random_pages()
    namespace = ram_cache.namespace(identity(pages))
    for groups, message in ([[pages], [pages]], "2 lists"), ([[pages, pages]], "2 tensors"), ([pages], "want a list"):
        with pytest.raises(telpher.InvalidError, match=message):
            namespace.attach(*groups)


def test_import_needs_no_other_package_and_loads_no_library():
    source = """
        del sys.modules["numpy"]
        for name in [name for name in sys.modules if name.startswith("telpher")]:
            del sys.modules[name]
        import telpher
        print({"numpy", "torch"} & set(sys.modules), "libtelpher" in Path("/proc/self/maps").read_text())
    """
    assert run_python(source).stdout == "set() False\n"


@pytest.fixture(params=["attached", "registered"])
def lend(request, ram_cache, agent):
    return agent.register if request.param == "registered" else lambda tensor: attach(ram_cache, tensor)[1]


def test_a_lent_tensor_cannot_be_resized_until_its_last_user_has_closed(need, device, lend):
    tensor = need("torch").ones(16, 64, device=device)
    address, first, second = tensor.data_ptr(), lend(tensor), lend(tensor[8:])
    for user in first, second:
        for resize in lambda: tensor[:].resize_(1 << 20), lambda: tensor.untyped_storage().resize_(0):
            with pytest.raises(RuntimeError, match="not resizable"):
                resize()
        assert tensor.data_ptr() == address
        user.close()
    assert tensor.resize_(1 << 20)[:1024].eq(1).all()


def test_an_array_of_a_lent_tensor_keeps_it_in_its_place_afterwards(need, lend):
    tensor = need("torch").ones(16, 64)
    with lend(tensor):
        array = tensor.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert array.sum() == 1024


@pytest.mark.parametrize("shift", [(8, 0), (0, 1), None], ids=["size", "flag", "unknown"])
def test_a_storage_of_another_layout_is_refused_and_left_as_it_was(need, lend, monkeypatch, shift):
    tensor = need("torch").ones(16, 64)
    layout = shift and tuple(map(operator.add, _fixed._layout(), shift))
    monkeypatch.setattr(_fixed, "_layout", lambda: layout)
    with pytest.raises(telpher.Error, match="from being resized"):
        lend(tensor)
    assert tensor.resize_(2048)[:1024].eq(1).all()


@pytest.mark.parametrize("given", [lambda tensor: tensor, lambda tensor: tensor.numpy()[8:]], ids=["itself", "array"])
def test_a_lent_tensor_is_not_moved_to_shared_memory(need, lend, given):
    tensor = need("torch").ones(16, 64)
    address = tensor.data_ptr()
    with lend(given(tensor)):
        for share in tensor.share_memory_, lambda: ForkingPickler.dumps(tensor):
            with pytest.raises(telpher.InvalidError, match="registered or attached"):
                share()
        assert tensor.data_ptr() == address
    address = tensor.share_memory_().data_ptr()
    with lend(tensor):
        assert tensor.untyped_storage().share_memory_().data_ptr() == address
