"""Telpher and NIXL behind the few calls that transfer.py makes. Each prepares all that it can beforehand."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from telpher import transfer

# Posts a request, and returns what waits for it.
Mover = Callable[[], Callable[[], object]]


def allocate(size: int, on_gpu: bool) -> Any:
    if not on_gpu:
        return np.zeros(size, np.uint8)
    torch = sys.modules["torch"]
    return torch.zeros(size, dtype=torch.uint8, device="cuda")


@dataclass
class Telpher:
    name: str
    path: str
    cleartext: bool = False

    def open(self, size: int, on_gpu: bool, is_initiator: bool) -> Any:
        self.agent, self.is_initiator = transfer.Agent(cleartext=self.cleartext), is_initiator
        if self.path == "shm" and not is_initiator:
            self.region = self.agent.alloc(size, "read-write")
            return np.frombuffer(self.region.memory(), np.uint8)
        self.region = self.agent.register(memory := allocate(size, on_gpu), "read-write")
        return memory

    def card(self) -> Any:
        return self.agent.address, self.region.key

    def connect(self, card: Any) -> None:
        if self.is_initiator:
            self.endpoint, self.key = self.agent.connect(card[0], path=self.path), card[1]

    def mover(self, get: bool, here: np.ndarray, there: np.ndarray, size: int, index_room: int, on_gpu: bool) -> Mover:
        """With index_room, all the descriptors in so many bytes are prepared, and each post picks from them."""
        if index_room:
            sides = (side.span(0, size, count=index_room // size) for side in (self.region, self.key))
            prepared = self.endpoint.prepare(*sides)
            picks = [side // size for side in (here, there)]
            if on_gpu:
                picks = [sys.modules["torch"].asarray(pick, device="cuda") for pick in picks]
            post = partial(prepared.get if get else prepared.put, *picks)
        else:
            prepared = self.endpoint.prepare(self.region.ranges(here, size), self.key.ranges(there, size))
            post = prepared.get if get else prepared.put
        return lambda: post().wait


@dataclass
class Nixl:
    name: str
    environment: dict[str, str]
    parameters: dict[str, str] = field(default_factory=dict)

    def open(self, size: int, on_gpu: bool, is_initiator: bool) -> Any:
        os.environ.update(
            {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "error"} | self.environment
        )
        import nixl

        self.threads = int(self.parameters.get("num_threads", 0))
        # An initiator that polls is faster without a progress thread, which would compete for its worker.
        config = nixl.nixl_agent_config(enable_prog_thread=not is_initiator, backends=[])
        self.agent = nixl.nixl_agent("initiator" if is_initiator else "target", config)
        self.agent.create_backend("UCX", self.parameters)
        self.memory, self.kind = allocate(size, on_gpu), "VRAM" if on_gpu else "DRAM"
        self.base = self.memory.data_ptr() if on_gpu else self.memory.ctypes.data
        self.agent.register_memory([(self.base, size, 0, "")], self.kind)
        self.is_initiator = is_initiator
        return self.memory

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.base

    def connect(self, card: Any) -> None:
        if self.is_initiator:
            self.agent.add_remote_agent(card[0])
            self.remote_base = card[1]

    def _prepare(self, here: np.ndarray, there: np.ndarray, size: int) -> list[Any]:
        sides = ("", self.base + here), ("target", self.remote_base + there)
        tables = [(name, np.stack([at, np.full_like(at, size), np.zeros_like(at)], axis=1)) for name, at in sides]
        return [self.agent.prep_xfer_dlist(name, table.astype(np.uint64), self.kind) for name, table in tables]

    def mover(self, get: bool, here: np.ndarray, there: np.ndarray, size: int, index_room: int, on_gpu: bool) -> Mover:
        """It takes indices only on the host, so it is given them there."""
        if cut := len(here) == 1 and self.threads > 0 and size >= 1 << 20:
            # Its threads share descriptors, so each needs one.
            size //= self.threads
            here, there = (side + np.arange(self.threads) * size for side in (here, there))
        if index_room:
            every = np.arange(0, index_room, size)
            (local, remote), picks = self._prepare(every, every, size), (here // size, there // size)
        else:
            (local, remote), picks = self._prepare(here, there, size), (np.arange(len(here)),) * 2
        ours, theirs = (pick.astype(np.int32) for pick in picks)
        operation = "READ" if get else "WRITE"
        make = partial(self.agent.make_prepped_xfer, operation, local, ours, remote, theirs, skip_desc_merge=cut)
        if index_room:
            return lambda: self._post(make())
        return partial(self._post, make())

    def _post(self, request: Any) -> Callable[[], None]:
        first = self.agent.transfer(request)

        def wait() -> None:
            state = first
            while state == "PROC":
                state = self.agent.check_xfer_state(request)
            if state != "DONE":
                raise SystemExit(f"{self.name}: a transfer failed")

        return wait


Contender = Telpher | Nixl
