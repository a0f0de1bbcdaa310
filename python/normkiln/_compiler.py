"""Runs normkiln-gen on the text of an op file."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_FILE = "op.json"


class Mistake(Exception):
    """In the op file. The message starts with the place."""


def _find() -> str:
    beside = os.pathsep.join([str(Path(__file__).parent / "prefix/bin"), os.environ.get("PATH", "")])
    if found := shutil.which(os.environ.get("NORMKILN_GEN") or "normkiln-gen", path=beside):
        return os.path.abspath(found)
    if named := os.environ.get("NORMKILN_GEN"):
        raise RuntimeError(
            f"NORMKILN_GEN is {named}, which is no program; unset it, and pip install 'normkiln[compiler]'"
        )
    raise RuntimeError(
        "@normkiln.op needs the compiler: pip install 'normkiln[compiler]', or set NORMKILN_GEN to a normkiln-gen"
    )


def _run(text: str, options: Sequence[str], result: str) -> bytes:
    # Neither Halide's variables nor another cache may shape a kernel.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HL_", "NORMKILN_CACHE"))}
    with tempfile.TemporaryDirectory(prefix="normkiln-") as folder:
        Path(folder, _FILE).write_text(text)
        command = [_find(), _FILE, *options, result]
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
        if run.returncode == 0:
            return Path(folder, result).read_bytes()
    if run.stderr.startswith(f"{_FILE}: "):
        raise Mistake(run.stderr.removeprefix(f"{_FILE}: ").strip())
    raise RuntimeError(f"normkiln-gen failed: {run.stderr.strip() or run.returncode}")


def check(text: str) -> None:
    _run(text, ["--header"], "op.h")


def shared_library(text: str, target: str, dtype: str) -> bytes:
    return _run(text, ["--targets", target, "--dtypes", dtype, "--output"], "libop.so")
