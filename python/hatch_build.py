"""Builds libtelpher and the telpher command into the package."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Python's names for the processors that Go builds for.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
# Go turns it off when it builds for another processor.
CGO = {"CGO_ENABLED": "1"}


class GoBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        require_tools()
        if version == "editable":
            folder = Path(self.root, "python/telpher/_native")
        else:
            self.scratch = tempfile.TemporaryDirectory()
            folder = Path(self.scratch.name)
            build_data["force_include"][str(folder)] = "telpher/_native"
        self.build_go("./cmd/libtelpher", folder / "libtelpher.so", "-buildmode=c-shared")
        # Without cgo, Go links the command in a way that auditwheel cannot read.
        self.build_go("./cmd/telpher", folder / "telpher")
        # The header that Go writes describes the library's insides.
        (folder / "libtelpher.h").unlink(missing_ok=True)
        shutil.copy(Path(self.root, "include/telpher.h"), folder)
        licenses = ["sh", "scripts/licenses", "./cmd/libtelpher", "./cmd/telpher"]
        (folder / "LICENSES.txt").write_bytes(subprocess.check_output(licenses, cwd=self.root, env=os.environ | CGO))
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_" + MACHINES.get(processor := go_setting("GOARCH"), processor)

    def build_go(self, package: str, output: Path, *flags: str) -> None:
        command = ["go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s -w", *flags, "-o", str(output), package]
        if subprocess.run(command, cwd=self.root, env=os.environ | CGO).returncode:
            raise SystemExit(f"Building {package} failed: see Go's messages above.")


def go_setting(name: str) -> str:
    return subprocess.check_output(["go", "env", name], text=True).strip()


def require_tools() -> None:
    if not shutil.which("go"):
        raise SystemExit("Building telpher needs Go 1.26 or newer, and there is no `go` on PATH.")
    compiler = shlex.split(go_setting("CC"))[0]
    if not shutil.which(compiler):
        raise SystemExit(
            f"Building telpher needs a C compiler, and there is no `{compiler}` on PATH. CC names another."
        )
