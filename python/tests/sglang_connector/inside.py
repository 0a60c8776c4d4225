"""An engine's own processes. They are forked after one import of SGLang, which takes ten times as long as a start."""

import gc
import logging
import multiprocessing
import os
import time
import traceback
from collections import Counter

import dill
import sglang.srt.arg_groups.pipeline
import sglang.srt.entrypoints.engine
from sglang.srt.managers.scheduler import Scheduler

from telpher.connector.hooks import intercept
from telpher.sglang import TelpherLinker
from telpher.sglang._metrics import Counts

from . import cpu

# Each model that needs a missing kernel is a warning.
logging.disable(logging.WARNING)
import sglang.srt.models.registry  # noqa: E402

logging.disable(logging.NOTSET)
gc.freeze()


def answer(pipe, subject):
    function = dill.loads(pipe.recv_bytes())
    try:
        pipe.send((True, function(subject)))
    except Exception:
        pipe.send((False, traceback.format_exc()))


def serve(pipe, rank_pipes, folder, variables, prepare, arguments):
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(log, descriptor)
    # Otherwise PyTorch listens on every address.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    os.environ.update(variables, SGLANG_CACHE_DIR=str(folder.parent / "sglang"))
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    _open_schedulers(rank_pipes)
    if arguments.get("device") == "cpu":
        cpu.supply()
    dill.loads(prepare)()
    engine = sglang.srt.entrypoints.engine.Engine(**arguments)
    pipe.send((True, None))
    while True:
        answer(pipe, engine)


def _open_schedulers(pipes):
    """Runs a test's functions between two steps, where the connector does not see them."""

    def ingest(ingest, scheduler, *arguments):
        if (pipe := pipes[scheduler.tp_group.rank_in_group]).poll():
            answer(pipe, scheduler)
        return ingest(scheduler, *arguments)

    def idle(idle, scheduler):
        time.sleep(0.001)
        idle(scheduler)

    def make(make, linker, *arguments, **named):
        Scheduler.telpher = linker
        make(linker, *arguments, **named)

    Scheduler.counts = Counter()
    intercept(Scheduler, "ingest_requests", ingest)
    intercept(Scheduler, "on_idle", idle)
    intercept(Scheduler, "_record_scheduler_state_for_paused_engine", idle)
    intercept(TelpherLinker, "__init__", make)
    intercept(Counts, "add", lambda add, counts, amounts: (add(counts, amounts), Scheduler.counts.update(amounts)))
