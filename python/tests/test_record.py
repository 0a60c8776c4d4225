import enum
import inspect
import pkgutil

import record

import telpher
import telpher.transfer

# Special methods that are part of a class's use. Python's own versions add others.
SPECIAL = ["__enter__", "__exit__", "__iter__", "__next__", "__len__", "__getitem__", "__bool__", "__await__"]
# Their constructors are not for users.
MADE_BY_TELPHER = {"Event", "Job", "Match", "Namespace", "Result", "Stats", "Subscription", "TierStats", "Worker"}
MADE_BY_TELPHER |= {"Endpoint", "List", "Notification", "Region", "Request", "Route", "Span"}


def describe_call(name, function):
    """Gives a line for each parameter, and one for all that are required, since adding to those breaks callers."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(required)})"
    for place, p in enumerate(parameters, 1):
        how = "a keyword" if p.kind is p.KEYWORD_ONLY else f"argument {place}"
        yield f"{name}: {p.name} is {how}" + ("" if p.default is p.empty else f", by default {p.default!r}")


def describe_class(name, kind):
    for base in kind.__mro__[1:]:
        if issubclass(base, Exception) or base is int:
            yield f"{name} derives from {base.__name__}"
    assert not issubclass(kind, tuple), f"callers would unpack {name}, and it could never gain a field"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
    elif not issubclass(kind, BaseException):
        yield from describe_members(name, kind)


def describe_members(name, kind):
    if kind.__name__ not in MADE_BY_TELPHER:
        yield from describe_call(name, kind)
    own = [base for base in kind.__mro__ if base.__module__.startswith("telpher")]
    fields = {field for base in own for field in inspect.get_annotations(base)}
    for member in fields | {member for base in own for member in vars(base)}:
        if member.startswith("_") and member not in SPECIAL:
            continue
        value = None if member in fields else getattr(kind, member)
        if inspect.isroutine(value):
            yield from describe_call(f"{name}.{member}", value)
        else:
            yield f"{name}.{member} is an attribute"


def test_record_of_python():
    modules = pkgutil.iter_modules(telpher.__path__, "telpher.")
    lines = [f"{module.name} is a module" for module in modules if "._" not in module.name]
    for module in telpher, telpher.transfer:
        for public in module.__all__:
            name, value = f"{module.__name__}.{public}", getattr(module, public)
            if inspect.isclass(value):
                lines += describe_class(name, value)
            elif callable(value):
                lines += describe_call(name, value)
            elif not inspect.ismodule(value):
                lines.append(f"{name} = {value!r}")
    record.check("python.txt", lines)
