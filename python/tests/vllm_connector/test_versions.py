"""vLLM's private names stay in one module, and an untried release is checked before it runs."""

import ast
import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import vllm
from support import ROOT
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

import telpher.vllm
from telpher.vllm._internals import RELIED_ON
from telpher.vllm._versions import TRIED

from .engine import prompt

SOURCES = {path.name: path.read_text() for path in Path(telpher.vllm.__file__).parent.rglob("*.py")}
# Python's, PyTorch's and Transformers'.
NOT_VLLMS = {"_asdict", "_fields", "_replace", "_modules", "_parameters", "_commit_hash"}


def members_used(source):
    """Yields the name of each member of another object, and whether it is wrapped."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")) | ast.Call(args=[ast.Name(id="self"), *_]):
                pass
            case ast.Attribute(attr=name) if not ast.unparse(node).startswith("torch."):
                yield name, False
            case ast.Call(func=ast.Name(id=function), args=[_, *_] as arguments) if re.search(
                "attr|intercept|caller|partial", function
            ):
                names = (argument.value for argument in arguments if isinstance(argument, ast.Constant))
                yield from ((name, function == "intercept") for name in names if isinstance(name, str))


def names_imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            paths = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)
            yield from (name for path in paths if path[0] == "vllm" for name in path)


def private(names):
    return {name for name in names if re.match("_[^_]", name)} - NOT_VLLMS


def private_names(source):
    return private([*names_imported(source), *(name for name, _ in members_used(source))])


def test_private_names_are_in_one_module():
    found = {name: names for name, source in SOURCES.items() if (names := private_names(source))}
    assert found.pop("_internals.py")
    assert found == {}


@pytest.mark.parametrize(
    "line",
    [
        "from vllm.a import _secret",
        "from vllm._secret import a",
        "import vllm._secret as a",
        "self._scheduler._secret()",
        "getattr(request, '_secret', None)",
        "intercept(self._worker, '_secret', self._hook)",
    ],
)
def test_a_private_name_is_noticed(line):
    assert private_names(line) == {"_secret"}


def test_what_is_private_or_wrapped_is_checked():
    used = [member for source in SOURCES.values() for member in members_used(source)]
    needed = private(name for name, _ in used) | {name for name, is_wrapped in used if is_wrapped}
    assert needed - {member.partition("(")[0] for members in RELIED_ON.values() for member in members} == set()


def test_ci_installs_the_tried_releases():
    assert tuple(sorted(re.findall(r"install-vllm \S+ ([\d.]+)", (ROOT / ".ci/run").read_text()))) == TRIED


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "9.0.0+cpu")


def test_an_untried_release_runs_and_says_so(start, untried):
    with mock.patch("telpher.vllm._versions.logger") as logger:
        start().ask(prompt(200))
    message, *arguments = logger.warning_once.call_args.args
    assert "untried with vLLM 9.0.0+cpu" in message % tuple(arguments)
    assert start().ask(prompt(200)) == 192


@pytest.mark.parametrize("build", ["", "+cu129"])
def test_a_tried_release_says_nothing(start, monkeypatch, build):
    monkeypatch.setattr(vllm, "__version__", TRIED[0] + build)
    with mock.patch("telpher.vllm._versions.logger") as logger:
        start()
    assert not logger.mock_calls


def test_an_untried_release_is_refused_with_every_cause(start, untried, monkeypatch):
    monkeypatch.delattr("vllm.model_executor.offloader.prefetch.PrefetchOffloader")
    monkeypatch.setattr(Scheduler, "_preempt_request", lambda self, request, timestamp: None)
    monkeypatch.setattr(Request, "__init__", lambda self: None)
    with pytest.raises(ValueError, match=r"does not work with vLLM 9\.0\.0") as refusal:
        start()
    for cause in (
        "cannot find vllm.model_executor.offloader.prefetch.PrefetchOffloader",
        "Scheduler has _preempt_request(request, timestamp) in place of",
        "Request has no drop_stale_output",
    ):
        assert cause in str(refusal.value)


def test_an_import_that_fails_names_the_release(untried, monkeypatch):
    monkeypatch.delattr("vllm.multimodal.hasher._get_image_id_bytes")
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("telpher.vllm")]:
            del sys.modules[name]
        with pytest.raises(ImportError, match=r"vLLM 9\.0\.0.*_get_image_id_bytes.*Use vLLM 0\.\d+\.\d+ or"):
            importlib.import_module("telpher.vllm")
