"""An engine's own processes. On a CPU they are forked after one import of SGLang, which takes ten starts' time."""

import gc
import logging
import multiprocessing
import os
import time
import traceback
from collections import Counter
from functools import partial

import dill
import patience
import sglang.srt.arg_groups.pipeline
import sglang.srt.entrypoints.engine
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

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


def serve(pipe, rank_pipes, folder, variables, prepare, is_forked, arguments):
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(log, descriptor)
    # Otherwise PyTorch listens on every address.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    os.environ.update(variables, SGLANG_CACHE_DIR=str(folder.parent / "sglang"))
    if is_forked:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    _supply()
    schedule = partial(_schedule, rank_pipes, prepare, not is_forked)
    sglang.srt.entrypoints.engine.Engine.run_scheduler_process_func = staticmethod(schedule)
    engine = sglang.srt.entrypoints.engine.Engine(**arguments)
    pipe.send((True, None))
    while True:
        answer(pipe, engine)


def _supply():
    if "SGLANG_USE_CPU_ENGINE" in os.environ:
        cpu.supply()


def _schedule(pipes, prepare, is_new, *arguments, **named):
    if is_new:
        _supply()
    _open_schedulers(pipes)
    patience.set_deadlines(*patience.SGLANG, patience.STEP)
    dill.loads(prepare)()
    run_scheduler_process(*arguments, **named)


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
