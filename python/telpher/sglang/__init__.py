"""Telpher's cache linker for SGLang. docs/guide/first-hit.md is the manual."""

from ._versions import check_release

check_release()

from ._linker import TelpherLinker  # noqa: E402

__all__ = ["TelpherLinker"]
