import ast
from pathlib import Path

import pytest
from support import run_python

import telpher

PACKAGE = Path(telpher.__file__).parent


def imported(package):
    """Yields the first name of each module that a package's files import, wherever they do."""
    for path in (PACKAGE / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module:
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                yield from (alias.name.partition(".")[0] for alias in node.names)


@pytest.mark.parametrize(
    ("package", "wanted", "barred"),
    [("connector", "psutil", {"vllm", "sglang"}), ("vllm", "connector", {"sglang"}), ("sglang", "connector", {"vllm"})],
)
def test_no_package_names_another_engine(package, wanted, barred):
    names = set(imported(package))
    assert wanted in names
    assert not names & barred


def test_the_core_loads_without_an_engine(need):
    need("torch")
    need("transformers")
    done = run_python("""
        import importlib, pkgutil, telpher.connector
        sys.modules.update(vllm=None, sglang=None)
        for module in pkgutil.iter_modules(telpher.connector.__path__, "telpher.connector."):
            print(importlib.import_module(module.name).__name__)
    """)
    assert "telpher.connector.finder" in done.stdout.split()
