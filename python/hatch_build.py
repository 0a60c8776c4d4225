"""Builds libtelpher and the telpher command into the package."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GoBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        require_tools()
        if version == "editable":
            folder = Path(self.root, "python/telpher/_native")
        else:
            self.scratch = tempfile.TemporaryDirectory()
            folder = Path(self.scratch.name)
            build_data["force_include"][str(folder)] = "telpher/_native"
        self.build_go("./cmd/libtelpher", folder / "libtelpher.so", "-buildmode=c-shared", cgo=True)
        self.build_go("./cmd/telpher", folder / "telpher", cgo=False)
        # The header that Go writes describes the library's insides.
        (folder / "libtelpher.h").unlink(missing_ok=True)
        shutil.copy(Path(self.root, "include/telpher.h"), folder)
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def build_go(self, package: str, output: Path, *flags: str, cgo: bool) -> None:
        command = ["go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s -w", *flags, "-o", str(output), package]
        if subprocess.run(command, cwd=self.root, env=os.environ | {"CGO_ENABLED": str(int(cgo))}).returncode:
            raise SystemExit(f"Building {package} failed: see Go's messages above.")


def require_tools() -> None:
    if not shutil.which("go"):
        raise SystemExit("Building telpher needs Go 1.26 or newer, and there is no `go` on PATH.")
    compiler = shlex.split(subprocess.check_output(["go", "env", "CC"], text=True))[0]
    if not shutil.which(compiler):
        raise SystemExit(
            f"Building telpher needs a C compiler, and there is no `{compiler}` on PATH. CC names another."
        )
