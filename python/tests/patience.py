"""Lifts the connectors' deadlines, which a busy machine would meet now and then. A test of one sets it again."""

import pkgutil

from support import PATIENCE

_CORE = (
    *("connector.jobs.LATE_SECONDS", "connector.jobs._PATIENCE_SECONDS", "connector.searches._GIVE_UP_SECONDS"),
    *("connector.jobs._LEAST_WAIT_SECONDS", "connector.jobs._MOST_WAIT_SECONDS", "connector.survey._WAIT_SECONDS"),
)
VLLM = (*_CORE, "vllm._worker._DRAIN_SECONDS", "vllm._neighbours._PATIENCE_SECONDS")
SGLANG = (*_CORE, "sglang._stores.LATE_SECONDS")
# This one decides only in which step a request starts.
STEP = "connector.searches._STEP_SECONDS"


def set_deadlines(*names, seconds=PATIENCE, assign=setattr):
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = pkgutil.resolve_name(f"telpher.{path}")
        assert hasattr(module, attribute), name
        assign(module, attribute, seconds)
