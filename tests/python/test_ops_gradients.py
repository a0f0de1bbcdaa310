"""The edges of an op's backward, on each route: row outputs, absent gradients, the range, and ops that have none."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from op_support import as_tuple, generate
from torch import nn
from torch_support import counting

import normkiln.torch
from normkiln.torch import ops

OPS = Path(__file__).resolve().parents[1] / "formulas/ops"
INF = float("inf")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    files = [json.loads((OPS / f"{name}.json").read_text()) for name in ("edges", "row_statistics")]
    return generate(tmp_path_factory.mktemp("gradients") / "lib.so", *files, quickly=True)


class Subclass(torch.Tensor):
    pass


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gradient(loss, x, **options):
    return torch.autograd.grad(loss(x := x.clone().requires_grad_()), x, **options)[0]


def compiled(loss, x):
    torch.compiler.reset()
    return gradient(torch.compile(loss, backend="aot_eager", fullgraph=True), x)


# Each gives the gradient of a loss.
ROUTES = {
    "kernel": gradient,
    "create_graph": functools.partial(gradient, create_graph=True),
    "subclass": lambda loss, x: gradient(lambda x: loss(x.as_subclass(Subclass)), x).as_subclass(torch.Tensor),
    "func": lambda loss, x: torch.func.grad(loss)(x),
    "vmap": lambda loss, x: gradient(lambda x: torch.vmap(loss)(x[None])[0], x),
    "vmap_of_grad": lambda loss, x: torch.vmap(torch.func.grad(loss))(x[None])[0],
    "compile": compiled,
    "export": lambda loss, x: gradient(torch.export.export(Wrapped(loss), (x,)).module(), x),
    "fx": lambda loss, x: gradient(torch.fx.symbolic_trace(Wrapped(loss)), x),
    "jit": lambda loss, x: gradient(torch.jit._trace.trace(Wrapped(loss), x, check_trace=False), x),
}


@pytest.mark.parametrize("route", ROUTES)
def test_row_outputs_have_gradients_and_unused_outputs_add_nothing(library, route):
    mine = normkiln.torch.load(library)

    def edges(x, output):
        return mine.edges(x, torch.zeros_like(x), x.new_ones(x.shape[-1:]))[output]

    for loss, x, wanted in [
        (lambda x: (x * edges(x, 4)).sum(), [3, 4], [0.04525, -0.03394]),
        (lambda x: edges(x, 1).sum(), [1, 2, 3, 4], [0.5, 1, 1.5, 2]),
        (lambda x: edges(x, 2).sum(), [0, 1, 2, 3], [0.53452, 0.30544, 0.07636, -0.15272]),
        (lambda x: mine.row_statistics(x)[2].sum(), [5, 0, 5, -7], [0.5, 0, 0.5, 0]),
        (lambda x: ops.add_rms_norm_f32(x, torch.ones_like(x), eps=1e-6)[0].sum(), [-INF, 1, 2, 3], [1, 1, 1, 1]),
    ]:
        with counting() as ran:
            got = ROUTES[route](loss, torch.tensor([x], dtype=torch.float32))
        torch.testing.assert_close(got[0].tolist(), [float(w) for w in wanted], atol=1e-5, rtol=0)
        assert any(name.endswith("_backward") for name in ran) == (route in ("kernel", "compile"))


def test_a_backward_on_arrays_takes_the_gradients_of_rows_by_name(library):
    mine, x = normkiln.load(library), np.float32([[1, 2, 3, 4]])
    assert mine.row_statistics_backward(x=x, dmean=np.float32([[8]]), dlargest=np.float32([1])).tolist() == [
        [2, 2, 2, 3]
    ]
    saved = {"sum": x, "weight": x[0]}
    assert mine.edges_backward(**saved, dsum=x)[0].tolist() == x.tolist()
    with pytest.raises(ValueError, match="x is absent"):
        mine.edges_backward(**saved, dsquare=np.float32([1]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("op", [ops.rms_norm_llama, ops.layer_norm_heads], ids=["rms", "layer"])
def test_large_and_small_rows_are_right_or_nan_in_both_passes(op, route):
    row, weights = torch.tensor([[3.0, -3, 1, 2]], dtype=torch.float64), torch.tensor([1.0, 2, -1, 3])
    norm = nn.functional.rms_norm if op is ops.rms_norm_llama else nn.functional.layer_norm
    wanted = gradient(lambda x: (norm(x, [4], eps=0) * weights).sum(), row)
    for size in 1e19, 1e15, 1e-15, 1e160:
        x = (row * size).to(torch.float64 if size > 1e38 else torch.float32)
        got = ROUTES[route](lambda x: (op(x, eps=0) * weights).sum(), x).double() * size
        on_kernel = route in ("kernel", "compile") and op is ops.layer_norm_heads and size == 1e19
        torch.testing.assert_close(got, wanted * (torch.nan if on_kernel else 1), atol=1e-5, rtol=0, equal_nan=True)
        y = torch.vmap(functools.partial(op, eps=0))(x)
        torch.testing.assert_close(y.double(), norm(row, [4], eps=0), atol=1e-5, rtol=0)


def test_the_modules_keep_the_range_under_create_graph():
    row, weights = torch.tensor([[3.0, -3, 1, 2]]), torch.tensor([1.0, 2, -1, 3])
    model = nn.Sequential(nn.RMSNorm(4, eps=0.0))
    wanted = gradient(lambda x: (model(x) * weights).sum(), row)
    with normkiln.torch.enable():
        enabled = gradient(lambda x: (model(x) * weights).sum(), row * 1e19, create_graph=True)
    normkiln.torch.patch(model)
    patched = gradient(lambda x: (model(x) * weights).sum(), row * 1e19, create_graph=True)
    torch.testing.assert_close([enabled * 1e19, patched * 1e19], [wanted, wanted])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_backward_that_reaches_any_output_of_an_op_without_one_raises(route, dtype):
    x = torch.randn(2, 8, dtype=dtype)
    message = "heaviside is not implemented" if route in ("export", "fx", "jit") else "add_rms_norm_f8 has no backward"
    for output in range(3):
        with pytest.raises(RuntimeError, match=message):
            ROUTES[route](lambda x, i=output: as_tuple(ops.add_rms_norm_f8(x, x, eps=1e-6))[i].float().sum(), x)


def test_an_op_without_a_backward_has_tangents_in_forward_mode():
    x = torch.randn(2, 8)
    torch.testing.assert_close(torch.func.jvp(lambda x: ops.add_rms_norm_i8(x, x, eps=1e-6)[0], (x,), (x,))[1], 2 * x)
