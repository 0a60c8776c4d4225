import ctypes
import re

from support import ROOT, run

from telpher import EventKind, Miss, Priority, Tier, _abi, _errors

HEADER = ROOT / "include" / "telpher.h"


def test_the_compiler_agrees_with_the_bindings(tmp_path):
    numbers = {name: value for name, value in vars(_abi).items() if name.isupper() and isinstance(value, int)}
    facts = {"TELPHER_" + name: value for name, value in numbers.items()}
    facts |= {f"TELPHER_TIER_{tier.name}": int(tier) for tier in Tier}
    facts |= {f"TELPHER_EVENT_{kind.name}": int(kind) for kind in EventKind}
    facts |= {f"TELPHER_{type(value).__name__.upper()}_{value.name}": int(value) for value in (*Miss, *Priority)}
    for status, error in _errors.BY_STATUS.items():
        words = "_".join(re.findall("[A-Z][a-z]+", error.__name__)[:-1]).upper()
        facts["TELPHER_" + {"": "FAILED", "FORK": "FORKED"}.get(words, words)] = int(status)
    for name in "event", "span", "post":
        facts[f"sizeof(telpher_{name})"] = getattr(_abi, name.upper()).size
    for struct in _abi.Sized.__subclasses__():
        name = "telpher_" + "_".join(re.findall("[A-Z][a-z]+", struct.__name__)).lower()
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        facts |= {f"offsetof({name}, {field})": getattr(struct, field).offset for field, _ in struct._fields_}
    source = tmp_path / "facts.c"
    source.write_text("".join(f'_Static_assert({fact} == {value}, "");\n' for fact, value in facts.items()))
    run("cc", "-fsyntax-only", "-include", HEADER, source)


def test_only_calls_that_never_wait_keep_the_gil():
    _, never_wait, may_wait = re.split(r"/\* ---- .* ---- \*/", HEADER.read_text())
    for declarations, bound in (never_wait, _abi.NEVER_WAIT), (may_wait, _abi.MAY_WAIT):
        declared = re.findall(r"^telpher_status telpher_(\w+)\(([^)]*)\)", declarations, re.MULTILINE)
        assert {name: len(arguments) for name, arguments in bound.items()} == {
            name: arguments.count(",") + 1 for name, arguments in declared
        }
