import ast
import json
import math
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import telpher
from telpher.connector.hints import NO_HINTS, Hints, read_hints
from telpher.connector.steering import Sessions

ODD = ["60", "", -1, 1e300, 10**400, math.nan, math.inf, [60], {"a": [1] * 9999}, "\n" * 9999]


def envelope(kind, version="1.0", protocol="0.1", **payload):
    action = SimpleNamespace(action_type=kind, action_version=version, payload=payload)
    return SimpleNamespace(protocol_version=protocol, actions=[action])


def test_what_is_not_for_telpher_is_left_alone():
    assert read_hints(None, None, None, 60) is NO_HINTS
    assert read_hints({"telpher": {}, 1: 2, "telpher_pin_seconds": None}, envelope("other"), None, 60) == Hints()
    assert read_hints("text", None, None, 60) == Hints()


def test_a_bad_parameter_is_refused_in_one_short_line():
    times, switches = ("pin_seconds", "ttl_seconds", "keep_seconds"), ("prefetch", "explain", "pin")
    for name, value in [*product(times, [*ODD, True]), *product(switches, [*ODD, 1])]:
        hints = read_hints({f"telpher_{name}": value}, None, None, 60)
        [refusal] = hints.refusals
        assert hints == Hints(stores_nothing=name == "ttl_seconds", refusals=[refusal])
        assert refusal.startswith(f"'telpher_{name}' is ")
        assert len(json.dumps(refusal)) < 200
        assert "\n" not in refusal
    assert len(read_hints({f"telpher_{n}": 1 for n in range(1000)}, None, None, 60).refusals) < 10


def test_an_operator_can_forbid_pins():
    assert "allows no pins" in read_hints({"telpher_pin_seconds": 1}, None, None, 0).refusals[0]


@pytest.mark.parametrize(
    ("given", "seconds"), [({}, 300), ({"ttl_s": 1.5}, 1.5), ({"ttl_s": 1e9}, 3600), ({"lease_id": "chat"}, 300)]
)
def test_a_retention_is_read_as_vllm_does(given, seconds):
    wanted = Hints(keep_seconds=seconds, sessions={"chat"})
    assert read_hints(None, envelope("cpu.retain", **given), "chat", 60) == wanted


@pytest.mark.parametrize(
    "bad",
    [
        envelope("cpu.retain"),
        envelope("cpu.invalidate", scope="all"),
        envelope("cpu.release", lease_id=[1]),
        envelope("cpu.retain", lease_id="a", ttl_s="1"),
        envelope("cpu.retain", lease_id="a", ttl_s=math.nan),
        envelope("cpu.retain", version="2", lease_id="a"),
        envelope("telpher.hints", protocol="1.0", telpher_prefetch=True),
    ],
)
def test_a_bad_action_is_refused(bad):
    hints = read_hints(None, bad, None, 60)
    [refusal] = hints.refusals
    assert hints == Hints(refusals=[refusal])


def test_too_many_actions_are_refused_together():
    many = envelope("cpu.retain", lease_id="a")
    many.actions *= 17
    assert read_hints(None, many, None, 60) == Hints(stores_nothing=True, refusals=["'actions' is 17: want 16 at most"])


def test_the_oldest_sessions_are_forgotten(monkeypatch):
    monkeypatch.setattr("telpher.connector.steering._MOST_SESSION_KEYS", 4)
    sessions = Sessions()
    for name, keys in ("a", [b"1"]), ("b", [b"2", b"3"]), ("a", [b"1", b"4"]), ("c", [b"5"]):
        sessions.add(b"tenant", name, keys)
    assert [sessions.take(b"tenant", name) for name in "abc"] == [[b"1", b"4"], [], [b"5"]]


def test_an_endless_session_keeps_its_latest_chunks_and_displaces_no_other(monkeypatch):
    monkeypatch.setattr("telpher.connector.steering._MOST_SESSION_KEYS", 4)
    monkeypatch.setattr("telpher.connector.steering._MOST_KEYS_OF_ONE", 2)
    sessions = Sessions()
    sessions.add(b"ann", "chat", [b"a"])
    for key in b"123456":
        sessions.add(b"bob", "chat", [bytes([key])])
    assert [sessions.take(tenant, "chat") for tenant in (b"ann", b"bob")] == [[b"a"], [b"5", b"6"]]


def test_every_log_line_names_telpher():
    lines = [
        node.args[0].value
        for path in Path(telpher.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("logger.", "warn_once"))
        if node.args and isinstance(node.args[0], ast.Constant)
    ]
    assert len(lines) > 20
    assert [line for line in lines if "Telpher" not in line] == []
