"""The op files in examples/ops, the scales of blocks, choices, and out=."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from op_support import EPS, as_tuple, assert_near, generate, inputs_of, layer, rms, rotate_half
from torch_support import both, counting, outputs_and_gradients

import normkiln
import normkiln.torch
from normkiln.torch import ops

EXAMPLES = sorted((Path(__file__).resolve().parents[2] / "examples/ops").glob("*.json"))
E8M0 = torch.float8_e8m0fnu
SCALES = {
    "name": "scales",
    "inputs": {"x": "element", "g": {"kind": "group", "size": 16}, "e": {"kind": "group", "dtype": "e8m0"}},
    "formula": ["narrow = g", "wide = e", "up = pow2_ceil(g)"],
    "outputs": {"narrow": {"kind": "group", "dtype": "e8m0"}, "wide": "group", "up": "group"},
}
# No branch that is taken has a NaN or an infinity in its gradient.
GUARDED = {
    "name": "guarded",
    "inputs": {"x": "element", "out": "column"},
    "formula": [
        "root = sqrt(x * out)",
        "length = sqrt(row_sum(x * x))",
        "y = where(x > 0, root, 0) + where(x > 2, log(root), x) + where(x != 0, x / length, 0)",
        "z = where(rotate_pairs(x) != 0, rotate_pairs(log(abs(x))), 0) + where(x > 9, rms_norm(x, 0), 0)",
    ],
    "outputs": {"y": "element", "z": "element"},
}
SATURATED = {
    "name": "saturated",
    "inputs": {"x": "element"},
    "formula": ["y = stored(x, f8e4m3)"],
    "outputs": {"y": "element"},
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    files = [json.loads(file.read_text()) for file in EXAMPLES]
    return normkiln.torch.load(
        generate(tmp_path_factory.mktemp("recipes") / "lib.so", *files, SCALES, GUARDED, SATURATED)
    )


def by_formula(op):
    def run(*inputs, **named):
        with torch.autograd.forward_ad.dual_level():
            return op(*inputs, **named)

    return run


routes = pytest.mark.parametrize("route", [lambda op: op, by_formula], ids=["kernel", "formula"])


def pairs(x, weight, cos, sin):
    n = rms(x) * weight
    return n * cos + rotate_half(n.unflatten(-1, (-1, 2))).flatten(-2) * sin


KEEP = torch.arange(2 * 5 * 3 * 40).view(2, 5, 3, 40) % 3 != 0
RECIPES = {
    "gemma_sandwich": ("eecc", lambda x, r, post, pre: (s := r + rms(x) * (1 + post), rms(s) * (1 + pre))),
    "rms_norm_rope_pairs": ("ectt", pairs),
    "dropout_add_layer_norm": ("eecc", lambda x, r, w, b: (s := r + x * KEEP / 0.75, layer(s) * w + b)),
    "log_softmax": ("e", lambda x: torch.log_softmax(x, -1)),
}


def test_every_example_is_checked():
    assert {file.stem for file in EXAMPLES} == {*RECIPES, "rms_norm_mxfp8"}


@routes
@pytest.mark.parametrize("name", RECIPES)
def test_an_example_computes_what_it_says_in_both_passes(library, name, route):
    def ours(x, *rest):
        rest = (KEEP, *rest, 0.25) if "dropout" in name else rest
        return route(getattr(library, name))(x, *rest, *[EPS] * bool(rest))

    inputs = [torch.randn({"e": KEEP.shape, "c": (40,), "t": (2, 5, 1, 40)}[kind]) for kind in RECIPES[name][0]]
    with counting() as ran:
        got = outputs_and_gradients(ours, *inputs)
    assert set(ran) == (set() if route is by_formula else set(both(name)))
    for result, value in zip(got, outputs_and_gradients(RECIPES[name][1], *(t.double() for t in inputs)), strict=True):
        assert_near(result, value, torch.float32)


@routes
def test_mxfp8_fills_its_range_and_takes_a_block_of_zeros(library, route):
    x = torch.randn(5, 96)
    x[1, 32:64] = 0
    q, scale = route(library.rms_norm_mxfp8)(x, None, EPS)
    assert (q.dtype, scale.dtype, scale.view(torch.uint8)[1, 1]) == (torch.float8_e4m3fn, E8M0, 0)
    largest = q.float().unflatten(-1, (3, 32)).abs().amax(-1).flatten()
    assert sorted(largest)[0] == 0 and sorted(largest)[1] >= 224
    torch.testing.assert_close(q.float() * scale.float().repeat_interleave(32, -1), rms(x), rtol=1 / 16, atol=1e-4)


@routes
def test_e8m0_has_torchs_bytes_and_rounds_up(library, route):
    every = torch.arange(256, dtype=torch.uint8).view(E8M0)[None]
    powers, x = every.float(), torch.zeros(1, 256 * 16)
    narrow, wide, up = route(library.scales)(x, powers, every)
    assert torch.equal(narrow.view(torch.uint8), every.view(torch.uint8))
    torch.testing.assert_close([wide, up], [powers] * 2, rtol=0, atol=0, equal_nan=True)
    narrow, _, up = route(library.scales)(x, powers.nextafter(torch.tensor(math.inf)), every)
    assert narrow.view(torch.uint8)[0].tolist() == [*range(1, 256), 255]
    torch.testing.assert_close(up, 2 * powers, rtol=0, atol=0, equal_nan=True)

    edges = torch.tensor([[0, -0.0, 2.0**-149, 3 * 2.0**-149, -1, math.inf, -math.inf, math.nan]])
    narrow, _, up = route(library.scales)(x[:, :128], edges, every[:, :8])
    assert narrow.view(torch.uint8)[0].tolist() == [0, 0, 0, 0, 255, 255, 255, 255]
    wanted = torch.tensor([[0, 0, 2.0**-149, 2.0**-147, math.nan, math.inf, math.nan, math.nan]])
    torch.testing.assert_close(up, wanted, rtol=0, atol=0, equal_nan=True)


@routes
def test_the_scales_of_blocks_at_zero_and_beside_nan_and_infinity(route):
    x = torch.ones(3, 256)
    x[0, :128], x[1, 3], x[2, 200] = 0, math.nan, math.inf
    _, q, scale = route(ops.add_rms_norm_f8_blocks)(x, torch.zeros_like(x), None, 0.5)
    torch.testing.assert_close(scale[0], torch.tensor([1e-10, 1]) / 448, rtol=1e-6, atol=0)
    assert q[0].tolist() == [0] * 128 + [448] * 128
    assert scale[1].isnan().all() and scale[2, 1].isnan() and q[1].float().isnan().all()


@routes
def test_a_branch_that_is_not_taken_adds_nothing_to_a_gradient(library, route):
    x = torch.tensor([[0.0, 0, 0, 0], [0, 4, -3, 0]], requires_grad=True)
    weight = torch.ones(4, requires_grad=True)
    y, z = route(library.guarded)(x, weight)
    dx, dweight = torch.autograd.grad(y.sum(), [x, weight], retain_graph=True)
    of_length = torch.tensor([0, 1 / 5 - 4 / 125, 1 / 5 + 3 / 125, 0])
    torch.testing.assert_close(dx, torch.stack([torch.ones(4), torch.tensor([1, 1 / 4 + 1 / 8, 1, 1]) + of_length]))
    torch.testing.assert_close(dweight, torch.tensor([0, 1.5, 0, 0]))
    torch.testing.assert_close(torch.autograd.grad(z.sum(), x)[0], torch.tensor([[0, 0, 0, 0], [0, -1 / 4, -1 / 3, 0]]))


@routes
def test_the_gradient_of_a_saturated_value_is_never_finite_and_wrong(library, route):
    x = torch.tensor([1.1, 1000, math.inf, math.nan], requires_grad=True)
    y = route(library.saturated)(x)
    assert y[:3].tolist() == [1.125, 448, 448]
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert dx[:2].tolist() == [1, 1] and dx.nan_to_num(1).tolist() == [1] * 4


def test_widths_that_do_not_fit_are_refused_on_both_routes():
    for route in (lambda op: op), by_formula:
        with pytest.raises(RuntimeError, match="x has a width of 7; expected a multiple of 2"):
            route(ops.rms_norm_rope)(torch.ones(2, 7), None, torch.ones(7), torch.ones(7), EPS)
    with pytest.raises(normkiln.ShapeMismatch, match="x has a width of 192; expected a multiple of 128"):
        normkiln.ops.add_rms_norm_f8_blocks(*np.ones((2, 3, 192), np.float32), None, EPS)


def compiled(op):
    return torch.compile(lambda *inputs, **named: op(*inputs, **named), backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("route", [lambda op: op, by_formula, compiled], ids=["kernel", "formula", "compiled"])
def test_out_takes_transposed_scales_and_an_input(route):
    x, residual, weight = inputs_of("add_rms_norm_f8_blocks", torch.bfloat16)
    x, residual, op = x.flatten(0, 1), residual.flatten(0, 1), route(ops.add_rms_norm_f8_blocks)
    wanted, padded, version = op(x, residual, weight, EPS), torch.zeros(2, 16), residual._version
    with counting() as ran:
        got = op(x, residual, weight, EPS, out=(residual, None, padded.T[:15]))
    assert got[0] is residual and residual._version > version and not padded[:, 15].any()
    assert all(torch.equal(a.float(), b.float()) for a, b in zip((*got[:2], padded.T[:15]), wanted, strict=True))
    assert sum(ran.values()) == (route is not by_formula)


def test_a_rotation_runs_in_place_on_a_slice_of_tensors_and_of_arrays():
    packed, (cos, sin) = torch.randn(2, 5, 3, 4, 80), torch.randn(2, 2, 5, 1, 80)
    wanted = packed.clone()
    wanted[:, :, 0] = ops.rms_norm_rope(packed[:, :, 0], None, cos, sin, EPS)
    array = packed.numpy().copy()
    for module, q, tables in (
        (ops, packed[:, :, 0], (cos, sin)),
        (normkiln.ops, array[:, :, 0], (cos.numpy(), sin.numpy())),
    ):
        assert module.rms_norm_rope(q, None, *tables, EPS, out=q) is q
    assert torch.equal(packed, wanted) and torch.equal(torch.from_numpy(array), wanted)


@routes
def test_a_wrong_out_is_refused_and_nothing_is_written(library, route):
    x, first, op = torch.randn(3, 8), torch.zeros(3, 8), route(ops.add_rms_norm_llama)
    for out, error, message in [
        (first, TypeError, "has 2 outputs"),
        ((first, first), RuntimeError, "one tensor for two outputs"),
        ((first, np.zeros((3, 8))), TypeError, "ndarray for y"),
        ((first, torch.zeros(1, 8)), RuntimeError, r"y .*\(1, 8\)"),
        ((first, first.double()), RuntimeError, "y .*64"),
        ((first, x.clone().requires_grad_()), RuntimeError, "passes no gradient"),
    ]:
        with pytest.raises(error, match=message):
            op(x, x, None, EPS, out=out)
    assert not first.any()
    assert as_tuple(route(library.guarded)(x, out=x[0], out_=(None, first)))[1] is first
