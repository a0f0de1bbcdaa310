"""Formulas in float64, written without the package's own interpreter, and small libraries of op files."""

import json
import os
import platform
import subprocess

import torch
from torch.nn import functional as F

EPS = 1e-3
NARROW = [torch.float32, torch.float16, torch.bfloat16]


def generate(library, *ops, dtypes="f32", passes="forward,backward", quickly=False):
    files = [library.with_name(f"{library.stem}_{op['name']}.json") for op in ops]
    for file, op in zip(files, ops, strict=True):
        file.write_text(json.dumps({"version": 1, **op}))
    x86 = "x86-avx2" if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not quickly else "x86-baseline"
    options = ["--targets", x86 if platform.machine() == "x86_64" else "arm-neon", "--dtypes", dtypes]
    command = [os.environ["NORMKILN_GEN"], *files, "--output", library, *options, "--passes", passes]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return library


def rms(v, eps=EPS):
    return v / (v.square().mean(-1, keepdim=True) + eps).sqrt()


def layer(v, eps=EPS):
    return rms(v - v.mean(-1, keepdim=True), eps)


def stored(v, dtype):
    return v + (v.to(dtype).double() - v).detach()


def quantised(y, most):
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / most
    return y / scale, scale


def add_and_quantise(most):
    def formula(dtype, x, residual, weight):
        total = stored(x + residual, dtype)
        return total, *quantised(rms(total) * weight, most)

    return formula


def rotate_half(v):
    first, second = v.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rope(dtype, x, weight, cos, sin):
    n = stored(rms(x), dtype) * weight
    return (n * cos + rotate_half(n) * sin,)


def in_blocks(dtype, x, residual, weight):
    total = stored(x + residual, dtype)
    q, scale = quantised((rms(total) * weight).unflatten(-1, (-1, 128)), 448)
    return total, q.flatten(-2), scale.squeeze(-1)


# For each: its inputs (an element, one in f32, a column, one for each sample), its outputs' dtypes, and its formula.
SHIPPED = {
    "rms_norm_llama": ("ec", [None], lambda d, x, w: (stored(rms(x), d) * w,)),
    "rms_norm_gemma": ("ec", [None], lambda d, x, w: (rms(x) * (1 + w),)),
    "gated_rms_norm": ("eec", [None], lambda d, x, g, w: (rms(x) * w * F.silu(g),)),
    "gated_rms_norm_qwen": ("eec", [None], lambda d, x, g, w: (stored(stored(rms(x), d) * w, d) * F.silu(g),)),
    "gated_rms_norm_mamba": ("eec", [None], lambda d, x, g, w: (stored(rms(x * F.silu(g)), d) * w,)),
    "layer_norm_heads": ("ess", [None], lambda d, x, w, b: (layer(x) * w + b,)),
    "adaptive_layer_norm": ("ess", [None], lambda d, x, scale, shift: (layer(x) * (1 + scale) + shift,)),
    "add_rms_norm_f32": ("efc", [torch.float32, None], lambda d, x, r, w: (x + r, rms(x + r) * w)),
    "add_rms_norm_llama": ("eec", [None, None], lambda d, x, r, w: (s := stored(x + r, d), stored(rms(s), d) * w)),
    "rms_norm_rope": ("ecss", [None], rope),
    "add_adaptive_layer_norm": (
        "eesss",
        [None, None],
        lambda d, x, r, gate, scale, shift: (s := stored(r + gate * x, d), layer(s) * (1 + scale) + shift),
    ),
    "add_rms_norm_f8_blocks": ("eec", [None, torch.float8_e4m3fn, torch.float32], in_blocks),
    "add_rms_norm_i8": ("eec", [None, torch.int8, torch.float32], add_and_quantise(127)),
    "add_rms_norm_f8": ("eec", [None, torch.float8_e4m3fn, torch.float32], add_and_quantise(448)),
    "layer_norm_i8": ("ecc", [torch.int8, torch.float32], lambda d, x, w, b: quantised(layer(x) * w + b, 127)),
}
TRAINABLE = list(SHIPPED)[:11]


def inputs_of(name, dtype, shape=(3, 5, 70)):
    shape = (*shape[:-1], 256) if name.endswith("blocks") else shape
    shapes = {"e": shape, "f": shape, "c": shape[-1:], "s": (shape[0], 1, shape[-1])}
    return [torch.randn(shapes[kind]).to(torch.float32 if kind == "f" else dtype) for kind in SHIPPED[name][0]]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_near(got, wanted, dtype):
    """Allows a rounding in the result's dtype and one of `stored`."""
    rtol = 2 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 2e-5
    atol = rtol * wanted.abs().max().item() / 2
    if got.dtype == torch.int8:
        rtol, atol = 0, 0.501
    elif got.dtype == torch.float8_e4m3fn:
        rtol, atol = 1.001 / 16, 2**-10
    torch.testing.assert_close(got.double(), wanted, rtol=rtol, atol=atol)


def assert_outputs(name, inputs, results):
    dtype, (_, dtypes, formula) = inputs[0].dtype, SHIPPED[name]
    assert [y.dtype for y in as_tuple(results)] == [own or dtype for own in dtypes]
    for got, wanted in zip(as_tuple(results), formula(dtype, *(t.double() for t in inputs)), strict=True):
        assert_near(got, wanted, dtype)
