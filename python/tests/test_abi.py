import ctypes
import re

from support import ROOT, run

from telpher import EventKind, Tier, _abi, _cache, _errors

HEADER = ROOT / "include" / "telpher.h"


def test_the_compiler_agrees_with_the_bindings(tmp_path):
    facts = {"TELPHER_ABI_VERSION": _abi.VERSION, "TELPHER_OK": _abi.OK, "TELPHER_PENDING": _abi.PENDING}
    facts |= {"TELPHER_KEY_BYTES": _abi.KEY_BYTES, "TELPHER_DIGEST_BYTES": _abi.DIGEST_BYTES}
    facts |= {f"TELPHER_TIER_{tier.name}": int(tier) for tier in Tier}
    facts |= {f"TELPHER_EVENT_{kind.name}": int(kind) for kind in EventKind}
    for status, error in _errors.BY_STATUS.items():
        words = "_".join(re.findall("[A-Z][a-z]+", error.__name__)[:-1]).upper()
        facts["TELPHER_" + {"": "FAILED", "FORK": "FORKED"}.get(words, words)] = status
    for name in "chunk", "event", "request":
        facts[f"sizeof(telpher_{name})"] = getattr(_abi, name.upper()).size
    for struct in _abi.Sized.__subclasses__():
        name = "telpher_" + ("stats" if struct is _cache._RawStats else struct.__name__.lower())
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
