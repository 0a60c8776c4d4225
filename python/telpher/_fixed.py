"""Keeps PyTorch from moving a tensor's bytes, and freeing their old place, while the library has their address."""

import ctypes
import functools
import sys
import threading
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ._errors import Error, InvalidError
from ._lifetime import when_dropped
from ._tensors import Strided

# A finalizer may take it on a thread that has it.
_lock = threading.RLock()
# A c10::StorageImpl has its size within this many words, and its flags in the next.
_SEARCHED_WORDS = 9
# The sizes of probes, which no count or pointer equals.
_PROBE_BYTES = 4099, 4101


@dataclass
class _State:
    holders: set[object] = field(default_factory=set)
    # None unless the storage was resizable. Then it is how many tensors used it.
    users: int | None = None


class _Hold:
    """While one lives, resize_ and share_memory_ raise for every tensor on the storage."""

    def __init__(self, storage: Any) -> None:
        with _lock:
            state = vars(storage).setdefault("_telpher", _State())
            state.holders.add(token := object())
            when_dropped(self, _release, storage, state, token)
            if storage.resizable():
                users = _users(storage)
                _set_resizable(storage, False)
                state.users = users
            for method in _moving_methods(storage):
                setattr(storage, method, _refuse_sharing)


def fixed(found: Strided) -> Strided:
    """Returns the same memory, with an alias that also keeps it in its place."""
    torch, numpy, owner = sys.modules.get("torch"), sys.modules.get("numpy"), found.alias
    # An array or a buffer may be a view of a tensor.
    while isinstance(owner, memoryview) or (numpy and isinstance(owner, numpy.ndarray)):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not torch or not isinstance(owner, torch.Tensor):
        return found
    return found._replace(alias=(found.alias, _Hold(owner.untyped_storage())))


def _release(storage: Any, state: _State, token: object) -> None:
    with _lock:
        state.holders.remove(token)
        if state.holders:
            return
        users, state.users = state.users, None
        # A new user on the CPU may be an array from Tensor.numpy, which counts on the same flag.
        if users is not None and (storage.device.type != "cpu" or _users(storage) <= users):
            _set_resizable(storage, True)
        for method in "_share_fd_cpu_", "_share_filename_cpu_":
            vars(storage).pop(method, None)


def _moving_methods(storage: Any) -> list[str]:
    """share_memory_ and multiprocessing call one of two methods, which moves what is not yet shared in its way."""
    if storage.device.type != "cpu":
        return []
    if not storage.is_shared():
        return ["_share_fd_cpu_", "_share_filename_cpu_"]
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return ["_share_fd_cpu_"]
    return ["_share_filename_cpu_"]


def _refuse_sharing() -> NoReturn:
    raise InvalidError(
        "share_memory_, which multiprocessing calls too, would move a tensor that is registered or attached: "
        "call it before that, or send a clone"
    )


def _users(storage: Any) -> int:
    """Reads the count of references, which follows the pointer to the virtual methods. Not all builds tell it."""
    return ctypes.c_uint32.from_address(storage._cdata + 8).value


def _set_resizable(storage: Any, resizable: bool) -> None:
    """Python can clear the flag only on the CPU, by Tensor.numpy, and never set it. So this writes it where it lies."""
    if (offsets := _layout()) and _size(storage, offsets[0]) == storage.nbytes():
        flag = ctypes.c_uint8.from_address(storage._cdata + offsets[1])
        if flag.value == storage.resizable():
            flag.value = resizable
            if storage.resizable() == resizable:
                return
            flag.value = storage.resizable()
    version = sys.modules["torch"].__version__
    raise Error(f"cannot keep the tensors of PyTorch {version} from being resized: pass NumPy arrays")


def _size(storage: Any, offset: int) -> int:
    return ctypes.c_int64.from_address(storage._cdata + offset).value


@functools.cache
def _layout() -> tuple[int, int] | None:
    """Returns the offsets of a storage's size and of its flag, if probes leave no doubt. It only reads."""
    wholes = [sys.modules["torch"].UntypedStorage(size, device="cpu") for size in _PROBE_BYTES]
    probes = [*wholes, *(whole[0 : whole.nbytes() - 1] for whole in wholes)]  # A slice is not resizable.
    for size in range(0, 8 * _SEARCHED_WORDS, 8):
        if all(_size(probe, size) == probe.nbytes() for probe in probes):
            for flag in range(size + 8, size + 16):
                if [ctypes.string_at(probe._cdata + flag, 1)[0] for probe in probes] == [1, 1, 0, 0]:
                    return size, flag
            break
    return None
