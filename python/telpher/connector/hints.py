"""Reads what a request asks of the cache: in its parameters, and in the KV hints that vLLM and SGLang share."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import Priority

# These two are vLLM's own, for its retentions.
KEEP_SECONDS, _MOST_KEEP_SECONDS = 300, 3600
# The server takes no longer pin or time to live.
MOST_SECONDS = 10 * 365 * 86400
_MOST_REFUSALS, _MOST_ACTIONS = 4, 16
_PREFIX = "telpher_"
TTL = "telpher_ttl_seconds"
# A proxy may pass a prefill engine's answer on as a request's parameters.
REPORT = "telpher_report"
_OWN_ACTION = "telpher.hints"
_ENDINGS = {"cpu.release": Priority.NORMAL, "cpu.invalidate": Priority.LOW}


@dataclass
class Hints:
    pin_seconds: float = 0
    ttl_seconds: float | None = None
    # None leaves it to the request's session and priority. With 0, nobody will come back for its chunks.
    keep_seconds: float | None = None
    prefetch: bool = False
    explain: bool = False
    stores_nothing: bool = False
    # The sessions that it is part of, and those that it ends, with what becomes of their chunks.
    sessions: set[str] = field(default_factory=set)
    endings: dict[str, Priority] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)

    def refuse(self, name: str, value: object, wanted: str) -> None:
        if len(self.refusals) < _MOST_REFUSALS:
            self.refusals.append(f"{reprlib.repr(name)} is {reprlib.repr(value):.80}: want {wanted}")


NO_HINTS = Hints()


def read_hints(parameters: object, envelope: Any, session: object, most_pin_seconds: float) -> Hints:
    """Never raises: what it cannot use is left out, and listed among the refusals."""
    if not (parameters or envelope or session):
        return NO_HINTS
    hints = Hints(sessions={session} if session and isinstance(session, str) else set())
    if isinstance(parameters, Mapping):
        _read_parameters(hints, parameters, most_pin_seconds)
    if envelope:
        _read_actions(hints, envelope, session, most_pin_seconds)
    if hints.keep_seconds is None and hints.sessions:
        hints.keep_seconds = KEEP_SECONDS
    return hints


def _read_actions(hints: Hints, envelope: Any, session: object, most_pin_seconds: float) -> None:
    actions = [action for action in envelope.actions if action.action_type in (_OWN_ACTION, "cpu.retain", *_ENDINGS)]
    if len(actions) > _MOST_ACTIONS:
        hints.refuse("actions", len(actions), f"{_MOST_ACTIONS} at most")
        hints.stores_nothing = True
        return
    for action in actions:
        kind, versions = action.action_type, (envelope.protocol_version, action.action_version.partition(".")[0])
        if versions != ("0.1", "1"):
            hints.refuse(kind, versions, "protocol 0.1 and version 1")
            hints.stores_nothing |= TTL in action.payload
        elif kind == _OWN_ACTION:
            _read_parameters(hints, action.payload, most_pin_seconds)
        else:
            _read_lease(hints, kind, action.payload, session)


def _read_parameters(hints: Hints, parameters: Mapping[Any, object], most_pin_seconds: float) -> None:
    times = {"pin_seconds": (1, most_pin_seconds), "ttl_seconds": (1, MOST_SECONDS)}
    times["keep_seconds"] = 0, _MOST_KEEP_SECONDS
    switches = "prefetch", "explain"
    for name, value in parameters.items():
        if not (isinstance(name, str) and name.startswith(_PREFIX)) or value is None or name == REPORT:
            continue
        if (own := name.removeprefix(_PREFIX)) in times:
            least, most = times[own]
            is_good, wanted = _is_within(value, least, most), f"a number from {least} to {most:.0f}"
            wanted = wanted if least <= most else "none, since this engine's most_pin_seconds allows no pins"
        elif own in switches:
            is_good, wanted = isinstance(value, bool), "true or false"
        else:
            is_good, wanted = False, "none but " + ", ".join(_PREFIX + known for known in (*times, *switches))
        if is_good:
            setattr(hints, own, value)
        else:
            # What was meant to expire must not stay.
            hints.stores_nothing |= own.startswith("ttl")
            hints.refuse(name, value, wanted)


def _read_lease(hints: Hints, kind: str, payload: Mapping[str, object], session: object) -> None:
    """Takes the actions of vLLM's own offload, whose leases are sessions here."""
    lease = payload.get("lease_id") or (None if kind == "cpu.invalidate" else session)
    seconds: Any = KEEP_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
    if kind == "cpu.invalidate" and payload.get("scope") == "request":
        hints.stores_nothing = True
    elif not isinstance(lease, str):
        hints.refuse(f"{kind}'s lease_id", lease, "a string")
    elif kind in _ENDINGS:
        hints.endings[lease] = _ENDINGS[kind]
        hints.sessions.discard(lease)
    elif _is_within(seconds, 1e-3, 1e300):
        hints.sessions.add(lease)
        hints.keep_seconds = max(hints.keep_seconds or 0, min(seconds, _MOST_KEEP_SECONDS))
    else:
        hints.refuse(f"{kind}'s ttl_s", seconds, "a number above 0")


def _is_within(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
