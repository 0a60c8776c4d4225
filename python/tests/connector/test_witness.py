"""The check of the weights, on the CPU and on a GPU."""

import weakref

import pytest
from conftest import _need

torch = _need("torch")

from telpher.connector.witness import Witness  # noqa: E402


@pytest.fixture(params=["cpu", "cuda"])
def device(request, need):
    if request.param == "cuda":
        need("cuda")
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_last_bit_of_one_weight_in_a_hundred(device, dtype):
    tensors = [torch.randn(512, 1024, device=device).to(dtype) for _ in range(3)]
    for _ in range(30):
        witness = Witness(tensors)
        assert not witness.look(tensors).saw_change()
        lowest_bytes = tensors[1].view(torch.uint8).view(-1)[:: dtype.itemsize]
        lowest_bytes ^= torch.rand(len(lowest_bytes), device=device) < 0.01
        assert witness.look(tensors).saw_change()


def test_one_expert_of_256(device):
    experts = torch.randn(256, 64, 64, device=device)
    for expert in experts[::5]:
        witness = Witness([experts])
        expert += 1
        assert witness.look([experts]).saw_change()


@pytest.mark.parametrize(("start", "size"), [(0, 1), (3, 4), (15, 2), (16, 16), (5, 60)])
def test_every_byte_of_a_small_tensor_and_none_of_its_neighbours(device, start, size):
    memory = torch.zeros(80, dtype=torch.uint8, device=device)
    tensors = [memory[start : start + size], memory[:0]]
    for place in range(len(memory)):
        witness = Witness(tensors)
        memory[place] += 1
        assert witness.look(tensors).saw_change() == (start <= place < start + size)


def test_a_thorough_look_misses_no_weight_and_no_swap(device):
    weights = torch.randn(301, 517, device=device).bfloat16()
    tensors = [weights.t()]
    assert not Witness(tensors).look(tensors, thorough=True).saw_change()
    for row, column in [(0, 0), (300, 516), *torch.randint(301, (20, 2)).tolist()]:
        witness = Witness(tensors)
        weights[row, column] *= -1
        assert witness.look(tensors, thorough=True).saw_change()
    words = weights.view(-1)[:4000].view(torch.int64)
    for first, second in (10, 11), (10, 207), (10, 500):
        witness = Witness(tensors)
        words[[first, second]] = words[[second, first]]
        assert witness.look(tensors, thorough=True).saw_change()


def test_a_change_that_is_undone_stays_seen(device):
    weights = torch.zeros(1000, device=device)
    witness = Witness([weights])
    for value in 1, 0:
        assert witness.look([weights.fill_(value)]).saw_change()


def test_freed_weights_are_neither_kept_nor_read(device):
    weights = torch.ones(1 << 24, device=device)
    witness, storage = Witness([weights]), weakref.ref(weights.untyped_storage())
    weights.data = torch.ones_like(weights)
    torch.cuda.empty_cache()
    assert storage() is None
    witness.glance()
    assert witness.look([weights], thorough=True).saw_change()


@pytest.mark.parametrize("later_glances", [0, 1, 15, 16, 40])
@pytest.mark.parametrize("place", [0, 500], ids=["edge", "inside"])
def test_the_next_look_reports_what_a_glance_saw(device, place, later_glances):
    weights = torch.zeros(1000, device=device)[1:]
    witness = Witness([weights])
    for _ in range(20):
        witness.glance()
    assert not witness.look([weights]).saw_change()
    weights[place] = 1
    witness.glance()
    weights[place] = 0
    for _ in range(later_glances):
        witness.glance()
    assert witness.look([weights]).saw_change()
