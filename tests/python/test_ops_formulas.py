"""Formulas that are not shipped, against torch's autograd in float64. A line of a formula is also one of Python.

NORMKILN_FORMULAS names a folder of op files to take in the place of the few that are made here.
"""

import json
import math
import os
import random
import re
from pathlib import Path

import pytest
import torch
from op_support import as_tuple, generate, layer, rms, rotate_half
from torch.nn import functional as F
from torch_support import counting

import normkiln.torch

ROWS, LEAST = (2, 3), 1e-9
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"i8": torch.int8, "f8e4m3": torch.float8_e4m3fn, "bool": torch.bool, "e8m0": torch.float8_e8m0fnu}
INPUTS = {"x": "element", "z": "element", "w": {"kind": "column", "default": 2}, "r": "row", "eps": "scalar"}

# Between them, the seeds use each of these.
STEPS = """A + B; A - B; A * B; A / (2 + abs(B)); -A; fma(A, B, w); min(A, B); max(A, B); sqrt(1 + A * A); exp(tanh(A));
sigmoid(A); relu(A); silu(A); gelu(A); gelu_tanh(A); stored(A); layer_norm(A + x, eps); rms_norm(A * z, eps);
A - row_mean(B); A * row_sum(B) / 37; A - row_max(A * B); log(2 + abs(A)); rsqrt(1 + A * A);
clamp(A, -1, 0.5); clamp(A, B, 1); A / pow2_ceil(1 + abs(B)); where(A > B, A, B * 2); A * w + rotate_half(A) * B;
rotate_pairs(A) + B; A * group_max(A + B, 16); A + group_sum(A * B, 16) / 9""".split(";")


def random_op(seed, steps):
    choose, lines = random.Random(seed).choice, ["v0 = x * w + z * r"]
    for i, step in enumerate(steps):
        other = choose(["x", "z", "w", "r", *(f"v{j}" for j in range(i))])
        lines.append(f"v{i + 1} = " + step.strip().replace("A", f"v{i}").replace("B", other))
    lines += [f"y = v{len(steps)} + eps", "m = sqrt(row_mean(v1 * v1))", "half = r / 2"]
    outputs = {"m": "row", "y": "element", choose(["v0", "v1", "v2"]): "element", "half": "row"}
    return {"name": f"random{seed}", "inputs": INPUTS, "formula": lines, "outputs": outputs}


def own_ops():
    steps = random.Random(0).sample(STEPS, len(STEPS))
    # Its backward has only y and e, and so has a second derivative.
    lines = ["e = exp(stored(x + z))", "y = sigmoid(exp(x + z) - 2)"]
    outputs = {"e": "element", "y": "element"}
    stand_in = {"name": "stand_in", "inputs": {"x": "element", "z": "element"}, "formula": lines, "outputs": outputs}
    return [stand_in, *(random_op(seed, steps[seed::3]) for seed in range(3))]


def op_files():
    folder = os.environ.get("NORMKILN_FORMULAS")
    return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*.json"))] if folder else own_ops()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("formulas") / "lib.so"
    return normkiln.torch.load(generate(path, *op_files(), dtypes="f64", quickly=True))


every_file = pytest.mark.parametrize("file", op_files(), ids=lambda file: file["name"])


def declared(file, side):
    operands = {name: {"kind": o} if isinstance(o, str) else o for name, o in file[side].items()}
    return {name: declared(file, "inputs")[o["like"]] if "like" in o else o for name, o in operands.items()}


def group_of(file):
    found = re.search(r'"size": (\d+)|, (16|32|64|128|256)\)', json.dumps(file))
    return int(found[1] or found[2]) if found else 1


def shape_of(file):
    return (*ROWS, 3 * group_of(file) if group_of(file) > 1 else 38 if "rotate" in str(file) else 37)


def pow2_ceil(v):
    return torch.exp2(torch.log2(v.detach()).ceil())


def rounded(v, dtype):
    if dtype == torch.float8_e8m0fnu:
        return pow2_ceil(v).clamp(min=2.0**-127).to(dtype).double()
    limits = {torch.int8: (-128, 127), torch.float8_e4m3fn: (-448, 448)}.get(dtype, (-math.inf, math.inf))
    return (v.nan_to_num(0).round() if dtype == torch.int8 else v).clamp(*limits).to(dtype).double()


def stored(v, dtype):
    result = v.clone()
    result.data.copy_(rounded(v, dtype))  # which the gradient does not see
    return result


def evaluate(file, inputs):
    shape, group = shape_of(file), group_of(file)

    def whole(v):
        return torch.as_tensor(v, dtype=torch.float64).expand(shape)

    def is_scalar(v):
        return not any(v.stride()) and not v.requires_grad

    functions = {name: getattr(torch, name) for name in "abs sqrt exp tanh sigmoid relu log rsqrt".split()}
    functions |= {"min": torch.minimum, "max": torch.maximum, "silu": F.silu, "gelu": F.gelu}
    functions |= {"gelu_tanh": lambda v: F.gelu(v, approximate="tanh"), "fma": lambda a, b, c: a * b + c}
    functions |= {"layer_norm": layer, "rms_norm": rms, "pow2_ceil": pow2_ceil, "rotate_half": rotate_half}
    functions["rotate_pairs"] = lambda v: rotate_half(v.unflatten(-1, (-1, 2))).flatten(-2)
    functions["where"] = lambda holds, a, b: torch.where(holds != 0, a, b)
    functions["clamp"] = lambda v, low, high: (
        v.clamp(low.flatten()[0].item(), high.flatten()[0].item())
        if is_scalar(low) and is_scalar(high)
        else v.maximum(low).minimum(high)
    )
    for name, reduce in {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}.items():
        functions[f"row_{name}"] = lambda v, f=reduce: f(v, -1, keepdim=True)
        functions[f"group_{name}"] = lambda v, _, f=reduce: f(v.unflatten(-1, (-1, group)), -1).repeat_interleave(
            group, -1
        )
    scope = {name: lambda *args, f=f: f(*map(whole, args)) for name, f in functions.items()}
    for (name, operand), value in zip(declared(file, "inputs").items(), inputs, strict=True):
        if operand["kind"] == "row" and value.shape in (ROWS, (6,)):
            value = value.reshape(*ROWS, 1)
        if operand["kind"] == "group":
            value = value.repeat_interleave(group, -1)
        scope[name] = whole(operand["default"] if value is None else value)
    likes = {id(scope[name]): DTYPES.get(o.get("dtype")) for name, o in declared(file, "inputs").items()}
    scope |= DTYPES
    scope["stored"] = lambda v, like=torch.float64: stored(whole(v), likes.get(id(like), like) or torch.float64)
    for line in file["formula"]:
        exec(line, scope)
    steps = {"element": 1, "group": group, "row": shape[-1]}
    return [whole(scope[name])[..., :: steps[o["kind"]]] for name, o in declared(file, "outputs").items()]


def make_input(file, operand, variant):
    if operand["kind"] == "scalar":
        return 0.25
    if "default" in operand and variant == 2:
        return None
    width = shape_of(file)[-1]
    shapes = {
        "element": [(*ROWS, width)] * 4,
        "group": [(*ROWS, width // group_of(file))] * 4,
        "column": [(width,), (2, 1, width), (width,), (3, width)],
        "row": [(2, 3), (2, 1, 1), (), (6,)],
    }
    own, values = DTYPES.get(operand.get("dtype"), torch.float64), torch.randn(shapes[operand["kind"]][variant])
    tensor = (values > 0 if own == torch.bool else values * (3 if own == torch.int8 else 1)).to(own)
    return tensor.requires_grad_(tensor.is_floating_point() and own != torch.float8_e8m0fnu)


def gradients(values, inputs, create_graph=False):
    """Of a sum with weights that each dtype holds exactly."""
    values = [v for v in values if v.requires_grad]
    weights = [(torch.arange(v.numel()).view(v.shape) % 7 - 2) / 4 for v in values]
    inputs = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad]
    if not values:
        return [torch.zeros_like(t) for t in inputs]
    loss = sum((v.double() * weight).sum() for v, weight in zip(values, weights, strict=True))
    return torch.autograd.grad(loss, inputs, create_graph=create_graph, retain_graph=True, materialize_grads=True)


def assert_all_near(results, values, least):
    for got, wanted in zip(results, values, strict=True):
        finite = wanted.detach().isfinite()
        assert got.shape == wanted.shape
        got, wanted, own = got.detach().double()[finite], wanted.detach()[finite], got.dtype
        if own == torch.int8:
            torch.testing.assert_close(got, wanted.clamp(-128, 127), rtol=0, atol=0.51)
        elif own == torch.float8_e8m0fnu:
            torch.testing.assert_close(got, rounded(wanted, own), equal_nan=True)
        elif wanted.numel() > 0:
            wanted = wanted.clamp(-448, 448) if own == torch.float8_e4m3fn else wanted
            share = max(least, torch.finfo(own).eps)
            torch.testing.assert_close(got, wanted, rtol=share, atol=share * (1 + wanted.abs().max().item()))


def has_backward(file):
    return all(o.get("dtype") not in ("i8", "f8e4m3", "e8m0") for o in declared(file, "outputs").values())


def judged(file, inputs):
    wide = [t.detach().double().requires_grad_(t.requires_grad) if isinstance(t, torch.Tensor) else t for t in inputs]
    return wide, evaluate(file, wide)


def by_kernel_and_formula(op, inputs):
    by_kernel = as_tuple(op(*inputs))
    with torch.autograd.forward_ad.dual_level():
        return by_kernel, as_tuple(op(*inputs))


@every_file
@pytest.mark.parametrize("variant", range(4))
def test_both_passes_and_the_fallbacks_agree_with_autograd(library, file, variant):
    name = file["name"]
    inputs = [make_input(file, operand, variant) for operand in declared(file, "inputs").values()]
    wide, wanted = judged(file, inputs)
    trains = has_backward(file) and any(value.requires_grad for value in wanted)
    with counting() as ran:
        by_kernel, by_formula = by_kernel_and_formula(getattr(library, name), inputs)
        for got in by_kernel, by_formula:
            assert_all_near(got, wanted, LEAST)
        if trains:
            first = gradients(wanted, wide, create_graph=True)
            for got in by_kernel, by_formula:
                assert_all_near(gradients(got, inputs), first, LEAST)
            again = gradients(by_kernel, inputs, create_graph=True)
            assert_all_near(again, first, LEAST)
    assert ran == {f"{name}_forward": 1} | ({f"{name}_backward": 1} if trains else {})
    # A gradient in a narrow dtype is rounded on its way into the second derivative.
    if trains and all(t.dtype == torch.float64 for t in (*again, *by_kernel)):
        assert_all_near(gradients(again, inputs), gradients(first, wide), 10 * LEAST)


@pytest.mark.parametrize("file", list(filter(has_backward, op_files())), ids=lambda file: file["name"])
def test_any_gradients_may_be_absent_beside_zeros_and_infinities(library, file):
    choose = random.Random(file["name"])
    for trial in range(8):
        inputs = [make_input(file, operand, trial % 2) for operand in declared(file, "inputs").values()]
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor) and choose.random() < 0.5:
                special = choose.choice([0, 0, math.inf, -math.inf]) if tensor.element_size() > 1 else 0
                tensor.data.view(-1)[choose.randrange(tensor.numel())] = special
        wide, wanted = judged(file, inputs)
        used = choose.sample(range(len(wanted)), choose.randint(1, len(wanted)))
        first = gradients([wanted[i] for i in used], wide)
        by_kernel, by_formula = by_kernel_and_formula(getattr(library, file["name"]), inputs)
        for got, create_graph in (by_kernel, False), (by_kernel, True), (by_formula, False):
            assert_all_near(gradients([got[i] for i in used], inputs, create_graph), first, LEAST)
