"""What the package's tests share."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

import telpher

ROOT = Path(__file__).resolve().parents[2]
RAM_BYTES = 32 << 20
CHUNK_BLOCKS = 4
PATIENCE = 60
# Linux picks none of these by itself, so one that is free now is still free when an engine has started.
_PORTS = iter(range(20000 + os.getpid() % 120 * 100, 32768))


def random_pages(blocks: int = 32, page_bytes: int = 256) -> np.ndarray:
    return np.random.default_rng(1).integers(1, 256, (blocks, page_bytes), dtype=np.uint8)


def identity(*tensors: Any, **fields: Any) -> telpher.Identity:
    group = telpher.Group([telpher.page_bytes(tensor) for tensor in tensors], CHUNK_BLOCKS)
    return telpher.Identity(**{"model": "test", "groups": [group]} | fields)


def attach(cache: telpher.Cache, *tensors: Any) -> tuple[telpher.Namespace, telpher.Worker]:
    namespace = cache.namespace(identity(*tensors))
    return namespace, namespace.attach(tensors)


def keys(count: int) -> list[bytes]:
    chain = [telpher.NO_KEY]
    for _ in range(count):
        chain.append(telpher.next_key(chain[-1], b"tokens"))
    return chain[1:]


def chunks(blocks: Sequence[int]) -> list[telpher.Chunk]:
    """Returns the first chunks of one prompt, in these blocks."""
    chain = [telpher.NO_KEY, *keys(len(blocks) // CHUNK_BLOCKS)]
    return [
        telpher.Chunk(key, blocks[i * CHUNK_BLOCKS : (i + 1) * CHUNK_BLOCKS], chain[i])
        for i, key in enumerate(chain[1:])
    ]


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


@contextmanager
def interrupted() -> Iterator[None]:
    """Expects Ctrl-C to end its body. That comes from a thread, which also shows that a wait has let go of the GIL."""
    waiter, ended = threading.get_ident(), threading.Event()

    def interrupt() -> None:
        while not ended.wait(0.2):
            stack = traceback.walk_stack(sys._current_frames()[waiter])
            if any(frame.f_globals.get("__name__", "").startswith("telpher") for frame, _ in stack):
                return os.kill(os.getpid(), signal.SIGINT)
        return None

    threading.Thread(target=interrupt).start()
    try:
        yield
    except KeyboardInterrupt:
        return
    finally:
        ended.set()
    raise AssertionError("it has ended by itself")


def free_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is left")


def run(*command: object, timeout: float = 5 * PATIENCE, **options: Any) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(source: str, *arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs source in a new interpreter, with this module's names."""
    prelude = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from support import *\n"
    source = prelude + textwrap.dedent(source)
    return run(sys.executable, "-c", source, *arguments, env=os.environ | environment)


class Child:
    process: subprocess.Popen[bytes]

    def pause(self) -> None:
        """What is asked of it meanwhile cannot end by itself, until the asker gives it up: a cache does after 4 s."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def is_up(cache: telpher.Cache) -> bool:
    try:
        cache.stats()
    except telpher.UnavailableError:
        return False
    return True
