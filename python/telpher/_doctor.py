from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ._errors import Error, InvalidError
from ._library import command_path

Value = str | int | os.PathLike[str]


@dataclass(frozen=True)
class Check:
    """One finding of `doctor`. Only one that has failed has a remedy."""

    name: str
    ok: bool
    detail: str
    remedy: str = ""


def doctor(**flags: Value | Sequence[Value] | None) -> list[Check]:
    """Checks this host and this interpreter's engines, as `telpher doctor` does.

    The arguments are that command's flags, such as ram="64GiB", dir=["/a", "/b"] or key_file=path.
    A wrong one raises InvalidError. A check that fails raises nothing.
    """
    command = [str(command_path()), "doctor", "--json"]
    for name, given in ({"python": sys.executable} | flags).items():
        for value in [given] if isinstance(given, str | int | os.PathLike) else given or []:
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            command.append(f"--{name.replace('_', '-')}={text}")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if not done.stdout:
        raise (InvalidError if done.returncode == 2 else Error)(done.stderr.decode(errors="replace").strip())
    return [Check(**check) for check in json.loads(done.stdout)["checks"]]
