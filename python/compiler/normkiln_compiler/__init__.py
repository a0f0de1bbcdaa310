"""The command normkiln-gen. It starts here, since this wheel may be left when the other is uninstalled."""

import sys


def main() -> None:
    try:
        from normkiln._commands import start
    except ImportError as error:
        sys.exit(f"normkiln-gen: {error}; install normkiln and normkiln-compiler into one environment")
    start("normkiln-gen")
