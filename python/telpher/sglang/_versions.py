"""Refuses the releases of SGLang that have not been read: the linker relies on the order of its scheduler's calls."""

import sglang

TRIED = "0.5.23"


def check_release() -> None:
    # Neither the kind of build, such as +cpu, nor a post-release changes that order.
    if str(sglang.__version__).partition("+")[0].partition(".post")[0] != TRIED:
        raise ImportError(
            f"Telpher does not work with SGLang {sglang.__version__}. "
            f"Use SGLang {TRIED}, or a Telpher that supports this one"
        )
