"""The commands that pip puts on the PATH. The programs lie in the wheels' prefix, beside what they read."""

import os
import signal
import sys
from pathlib import Path


def start(name: str) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).parent / "prefix/bin" / name
    try:
        os.execv(program, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{program}: {error.strerror}; install normkiln and normkiln-compiler into one environment")


def normkiln() -> None:
    start("normkiln")
