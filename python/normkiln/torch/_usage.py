"""Tells which of our kernels ran for torch, and on what."""

import atexit
import contextlib
import json
import os
import warnings
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

from normkiln import _native
from normkiln._call import ENTRIES
from normkiln.torch import _switch
from normkiln.torch._call import switch
from normkiln.torch._call.op import NAMES, NORMS

NAMES.update({entry.number: (entry.op, entry) for entry in ENTRIES.values()})  # those of aten's kernels
_MOST_SHAPES = 4096  # normkiln tune takes no more


def call_counts() -> dict[str, int]:
    """Returns how often each of our kernels has run for torch in this process. Calls left to torch are not counted.

    A pass of an op file has a key once it has run, and reads as 0 until then.
    """
    counts: Counter[str] = Counter()
    for number, (name, entry) in list(NAMES.items()):
        if (calls := _native.entry_calls(number)) or name in NORMS:
            counts[f"{name}_{entry.pass_}"] += calls
    return counts


def record_shapes(path: str | os.PathLike[str]) -> AbstractContextManager[object]:
    """Enables our kernels, and records the shapes that they run on for `normkiln tune --shapes-file`.

    It starts at once. The file is written at the end of the `with` block, or without one when the process exits.
    """
    file = Path(path).resolve()
    if file.exists() and not file.is_file():
        raise ValueError(f"{path} exists, and is not a regular file")
    if not os.access(file.parent, os.W_OK) or not file.parent.is_dir():
        raise ValueError(f"{file.parent} is not a folder that can be written to")
    finish = contextlib.ExitStack()
    if not switch["CPU"]:
        finish.enter_context(_switch.enable())
    before, process = Counter(dict(_native.watch_shapes(True))), os.getpid()

    @finish.callback
    def write() -> None:
        atexit.unregister(finish.close)
        work: Counter[str] = Counter()
        for use, calls in (Counter(dict(_native.watch_shapes(False))) - before).items():
            work[_entry(*use)] += calls * use[2] * use[3]
        if os.getpid() == process:
            _write(file, [shape for shape, _ in (+work).most_common(_MOST_SHAPES)])
            if not work:
                advice = "A model that spells its norms out needs normkiln.torch.patch(model)"
                warnings.warn(f"{path} has no shapes, since none of normkiln's kernels ran. {advice}", stacklevel=2)

    atexit.register(finish.close)
    return finish


def _entry(number: int, dtype: str, rows: int, width: int, pixels: int, parameters: str, lacks_statistics: int) -> str:
    name, entry = NAMES[number]
    unusual = {
        "parameters": parameters != "f32" and parameters,
        "statistics": lacks_statistics and "none",
        "residual": name == f"add_{entry.op}",
        "pixels": pixels,
    }
    usual = {"rows": rows, "width": width, "dtype": dtype, "pass": entry.pass_, "op": entry.op}
    return json.dumps(usual | {key: value for key, value in unusual.items() if value})


def _write(file: Path, shapes: list[str]) -> None:
    lines = ",".join(f"\n    {shape}" for shape in shapes)
    part = file.with_name(f"{file.name}.{os.getpid()}.part")
    try:
        part.write_text(f'{{\n  "version": 1,\n  "shapes": [{lines}\n  ]\n}}\n')
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)
