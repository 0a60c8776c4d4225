"""Reaches the parts of an engine that its connector interface does not hand over."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def caller_with(attribute: str) -> Any:
    """Returns the nearest object with such an attribute whose method is running on this thread, or None."""
    frame = inspect.currentframe()
    while frame and not hasattr(frame.f_locals.get("self"), attribute):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def required_caller(attribute: str, role: str) -> Any:
    if (caller := caller_with(attribute)) is None:
        raise ValueError(f"Telpher cannot find the engine's {role}, without which it could give wrong answers")
    return caller


def intercept(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """Sends the calls of a method to hook, with the original as a first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*arguments: Any, **named: Any) -> Any:
        return hook(original, *arguments, **named)

    is_bound_to_class = isinstance(owner, type) and inspect.ismethod(original)
    setattr(owner, name, staticmethod(hooked) if is_bound_to_class else hooked)
