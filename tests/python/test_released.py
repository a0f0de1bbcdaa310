"""What commit a6f0620 wrote or took. It gave ops.digest from digests() below, and pickled the model with torch.save."""

import hashlib
import inspect
import os
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch_support import both, counting

import normkiln.torch

RELEASED = Path(__file__).resolve().parents[1] / "released/a6f0620"

# For each op: its inputs' kinds (element, one in bf16, column, row, scalar), and the outputs that get a gradient.
OPS = {
    "add_norm_gate": ("eeecs", {"sum": 0, "y": 1}),
    "sandwich": ("ebccrrss", {"sum": 0, "y": 2}),
    "with_rows": ("eec", {"sum": 0, "y": 2}),
    "activations": ("ecrs", {"y": 0}),
}


def digest_of(library, name, dtype, width):
    def filled(seed, shape, own):
        return ((np.arange(np.prod(shape)) * (37 + 10 * seed) % 101 - 50) / 32).astype(own).reshape(shape)

    kinds, outputs = OPS[name]
    like = {"e": ((5, width), dtype), "b": ((5, width), ml_dtypes.bfloat16), "c": ((width,), dtype), "r": ((5,), "f4")}
    forward = getattr(library, name)
    values = [0.25 if kind == "s" else filled(i, *like[kind]) for i, kind in enumerate(kinds)]
    given = dict(zip(inspect.signature(forward).parameters, values, strict=False))
    results = forward(**given)
    results = results if isinstance(results, tuple) else (results,)
    for output, place in outputs.items():
        given |= {output: results[place], f"d{output}": filled(9 + place, *like["e"])}
    gradients = getattr(library, f"{name}_backward")(**given)
    return hashlib.sha256(b"".join(array.tobytes() for array in (*results, *gradients))).hexdigest()[:16]


def digests(folder):
    flags = ["--targets", "x86-baseline", "--dtypes", "f32,bf16", "--output", folder / "lib.so"]
    subprocess.run([os.environ["NORMKILN_GEN"], *sorted(RELEASED.glob("ops/*.json")), *flags], check=True)
    library = normkiln.load(folder / "lib.so")
    cases = [(name, dtype, width) for name in OPS for dtype in (np.float32, ml_dtypes.bfloat16) for width in (5, 77)]
    return "".join(f"{n} {np.dtype(d)} {w}: {digest_of(library, n, d, w)}\n" for n, d, w in cases)


def test_its_op_files_compile_and_give_the_bits_that_they_gave(tmp_path):
    assert digests(tmp_path) == (RELEASED / "ops.digest").read_text()


def test_its_pickled_model_is_still_patched_and_gives_its_results():
    saved = torch.load(RELEASED / "patched_model.pt", weights_only=False)
    x = saved["x"].repeat(400, 1).requires_grad_()
    with counting() as ran:
        y = saved["model"](x)
        y.square().sum().backward()
    assert set(ran) == {*both("layer_norm"), *both("rms_norm"), *both("add_rms_norm"), *both("rms_norm_gemma")}
    torch.testing.assert_close((y[:4], x.grad[:4]), (saved["y"], saved["dx"]))
