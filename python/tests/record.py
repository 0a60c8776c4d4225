"""Compares lines with a file in api/."""

import os

from support import ROOT

# The other files decide whether stored chunks are found, so nothing rewrites them.
GOLDENS = {"vllm.txt"}


def check(name, lines):
    path, lines = ROOT / "api" / name, set(lines)
    if name in GOLDENS and os.environ.get("TELPHER_UPDATE_GOLDENS"):
        path.write_text("".join(f"{line}\n" for line in sorted(lines)))
    kept = set(path.read_text().splitlines())
    changes = [f"- {line}" for line in sorted(kept - lines)] + [f"+ {line}" for line in sorted(lines - kept)]
    advice = "If that is meant, run scripts/update-goldens" if name in GOLDENS else "Stored chunks would be lost"
    assert not changes, "\n".join([f"api/{name} differs. {advice}:", *changes])
