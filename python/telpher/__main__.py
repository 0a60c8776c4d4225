"""The `telpher` command, which is a Go program that takes this process over."""

import os
import signal
import sys

from ._library import command_path


def main() -> None:
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(command_path(), ["telpher", *sys.argv[1:]])


if __name__ == "__main__":
    main()
