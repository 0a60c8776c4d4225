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
# How far a c10::StorageImpl is searched for its flag. Each is longer.
_SEARCHED_BYTES = 80


@dataclass
class _State:
    holders: set[object] = field(default_factory=set)
    was_resizable: bool = False


class _Hold:
    """While one lives, resize_ and share_memory_ raise for every tensor on the storage."""

    def __init__(self, storage: Any) -> None:
        with _lock:
            state = vars(storage).setdefault("_telpher", _State())
            state.holders.add(token := object())
            when_dropped(self, _release, storage, state, token)
            if storage.resizable():
                state.was_resizable, _resizable(storage).value = True, False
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
        if state.was_resizable:
            state.was_resizable, _resizable(storage).value = False, True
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


def _resizable(storage: Any) -> ctypes.c_bool:
    return ctypes.c_bool.from_address(storage._cdata + _resizable_offset())


@functools.cache
def _resizable_offset() -> int:
    """Python can clear a storage's flag only on the CPU, by Tensor.numpy, and never set it. So find where it lies."""
    torch = sys.modules["torch"]
    whole = torch.UntypedStorage(1, device="cpu")
    part = whole[0:1]  # not resizable
    yes, no = (ctypes.string_at(storage._cdata, _SEARCHED_BYTES) for storage in (whole, part))
    # The flags follow the size, which is the last word to be 1 in both. Before it are counts and pointers.
    one = (1).to_bytes(8, sys.byteorder)
    sizes = [at for at in range(0, _SEARCHED_BYTES - 8, 8) if yes[at : at + 8] == no[at : at + 8] == one]
    for at in range(sizes[-1] + 8, sizes[-1] + 16) if sizes else ():
        if (yes[at], no[at]) == (1, 0):
            ctypes.c_bool.from_address(whole._cdata + at).value = False
            if not whole.resizable():
                return at
            ctypes.c_bool.from_address(whole._cdata + at).value = True
    raise Error(f"cannot keep the tensors of PyTorch {torch.__version__} from being resized: pass NumPy arrays")
