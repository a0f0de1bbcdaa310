"""Tells which of our kernels ran for torch, and on what."""

import atexit
import contextlib
import itertools
import json
import os
import warnings
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

from normkiln import _native
from normkiln.torch import _ops, _switch
from normkiln.torch._library import FORMS

# In the order of native/torch/usage.h and of normkiln_dtype.
_PASSES = ("forward", "backward")
_PARAMETERS = ("f32", "same", "none")
_DTYPES = {1: "f32", 2: "f16", 3: "bf16", 4: "f64"}

_MOST_SHAPES = 4096  # normkiln tune takes no more


def call_counts() -> dict[str, int]:
    """Returns how often each of our kernels has run for torch in this process. Calls left to torch are not counted.

    A pass of an op file has a key once it has run, and reads as 0 until then.
    """
    counts = Counter(dict(zip(map("_".join, itertools.product(FORMS, _PASSES)), _native.call_counts(), strict=True)))
    for number, entry in list(_ops.entries.items()):
        if calls := _native.entry_calls(number):
            counts[f"{'ops.' if entry.op in FORMS else ''}{entry.op}_{entry.pass_}"] += calls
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
    if not _switch.enabled_keys:
        finish.enter_context(_switch.enable())
    before, process = Counter(dict(_native.watch_shapes(True))), os.getpid()

    @finish.callback
    def write() -> None:
        atexit.unregister(finish.close)
        calls = Counter(dict(_native.watch_shapes(False))) - before
        busiest = sorted(calls, key=lambda use: -calls[use] * use[3] * use[4])
        if os.getpid() == process:
            _write(file, [_entry(use) for use in busiest if use[3] * use[4] > 0][:_MOST_SHAPES])
            if not busiest:
                advice = "A model that spells its norms out needs normkiln.torch.patch(model)"
                warnings.warn(f"{path} has no shapes, since none of normkiln's kernels ran. {advice}", stacklevel=2)

    atexit.register(finish.close)
    return finish


def _entry(use: tuple[int, ...]) -> dict[str, object]:
    form, backward, dtype, rows, width, pixels, parameters, lacks_statistics, number = use
    entry = {"rows": rows, "width": width, "dtype": _DTYPES[dtype], "pass": _PASSES[backward]}
    if parameters:
        entry["parameters"] = _PARAMETERS[parameters]
    if lacks_statistics:
        entry["statistics"] = "none"
    if form == len(FORMS):
        return entry | {"op": _ops.entries[number].op}
    entry["op"] = "rms_norm" if "rms" in FORMS[form] else "layer_norm"
    if FORMS[form].startswith("add_"):
        entry["residual"] = True
    if pixels > 0:
        entry["pixels"] = pixels
    return entry


def _write(file: Path, shapes: list[dict[str, object]]) -> None:
    lines = ",".join(f"\n    {json.dumps(shape)}" for shape in shapes)
    part = file.with_name(f"{file.name}.{os.getpid()}.part")
    try:
        part.write_text(f'{{\n  "version": 1,\n  "shapes": [{lines}\n  ]\n}}\n')
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)
