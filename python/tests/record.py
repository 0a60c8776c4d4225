"""Holds lines against a record in api/, as the Go package internal/testutil/record does."""

import os

from support import ROOT


def check(name, lines):
    path = ROOT / "api" / name
    recorded, lines = set(path.read_text().splitlines() if path.exists() else ()), set(lines)
    gone, added = sorted(recorded - lines), sorted(lines - recorded)
    changes = "".join(f"\n- {line}" for line in gone) + "".join(f"\n+ {line}" for line in added)
    assert not gone, f"{path} promises what is now gone or changed:{changes}"
    if added:
        assert os.environ.get("TELPHER_RECORD"), (
            f"{path} lacks these. To keep them for ever, run scripts/record:{changes}"
        )
        path.write_text("".join(f"{line}\n" for line in sorted(lines)))
