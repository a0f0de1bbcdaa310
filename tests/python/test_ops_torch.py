"""normkiln.torch.ops: the kernels under autograd, and the formula where they do not apply."""

import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from op_support import EPS, NARROW, SHIPPED, TRAINABLE, as_tuple, assert_near, assert_outputs, generate, inputs_of
from torch import nn
from torch.autograd import forward_ad
from torch_support import both, counting, outputs_and_gradients

import normkiln.torch
from normkiln.torch import ops

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/op_file"


def ours(name):
    return lambda *inputs: as_tuple(getattr(ops, name)(*inputs, EPS))


def exact(name, dtype=torch.float32):
    return lambda *inputs: SHIPPED[name][2](dtype, *(t.double() for t in inputs))


class Subclass(torch.Tensor):
    pass


def as_formula(name):
    return lambda x, *rest: tuple(y.as_subclass(torch.Tensor) for y in ours(name)(x.as_subclass(Subclass), *rest))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", SHIPPED)
def test_kernel_and_fallback_both_compute_the_formula(name, dtype):
    inputs = inputs_of(name, dtype)
    for route, kernels in (ours, {f"{name}_forward": 1}), (as_formula, {}):
        with counting() as ran:
            assert_outputs(name, inputs, route(name)(*inputs))
        assert ran == kernels


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", TRAINABLE)
def test_gradients_are_those_of_autograd(name, dtype):
    inputs = inputs_of(name, dtype)
    wanted = outputs_and_gradients(exact(name, dtype), *(t.double() for t in inputs))
    for route, kernels in (ours, both(name)), (as_formula, ()):
        with counting() as ran:
            got = outputs_and_gradients(route(name), *inputs)
        assert set(ran) == set(kernels)
        for result, value in zip(got, wanted, strict=True):
            assert_near(result, value, dtype)


@pytest.mark.parametrize("name", TRAINABLE)
def test_any_one_gradient_of_any_one_output_is_as_among_all(name):
    inputs = inputs_of(name, torch.bfloat16)
    for output in range(len(SHIPPED[name][1])):
        every = [t.clone().requires_grad_() for t in inputs]
        wanted = torch.autograd.grad(ours(name)(*every)[output].sum(), every)
        for place in range(len(inputs)):
            y = ours(name)(*inputs[:place], every[place], *inputs[place + 1 :])[output]
            assert y.requires_grad == bool(wanted[place].any())
            if y.requires_grad:
                assert torch.equal(torch.autograd.grad(y.sum(), every[place])[0], wanted[place])


def saved_by(function, inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        outputs = function(*(t.requires_grad_() for t in inputs))
    return sorted([t.data_ptr() for t in (*inputs, *outputs)].index(address) for address in saved)


def test_autograd_saves_only_what_the_backward_reads():
    assert saved_by(ours("add_rms_norm_f32"), inputs_of("add_rms_norm_f32", torch.bfloat16)) == [2, 3]  # weight, sum
    assert saved_by(ours("adaptive_layer_norm"), inputs_of("adaptive_layer_norm", torch.float32)) == [0, 1]
    assert saved_by(ours("add_rms_norm_i8"), inputs_of("add_rms_norm_i8", torch.float32)) == []


def higher_gradients(function, inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    values, found = function(*inputs), []
    for _ in range(3):
        values = torch.autograd.grad(sum((v / 4).sin().sum() for v in values), inputs, create_graph=True)
        found += values
    return found


@pytest.mark.parametrize("name", TRAINABLE)
def test_second_and_third_derivatives_are_right(name):
    inputs = inputs_of(name, torch.float32, (2, 3, 8))
    with counting() as ran:
        got = higher_gradients(ours(name), inputs)
    assert ran == {f"{name}_forward": 1}
    for result, value in zip(got, higher_gradients(exact(name), [t.double() for t in inputs]), strict=True):
        torch.testing.assert_close(result.double(), value, rtol=1e-3, atol=1e-3 * value.abs().max().item())


def tangents(function, *inputs):
    with forward_ad.dual_level():
        return [
            forward_ad.unpack_dual(y).tangent for y in function(*(forward_ad.make_dual(t, t.cos()) for t in inputs))
        ]


TRANSFORMS = {
    "vmap": lambda f, x, r, w: torch.vmap(f, (0, 0, None))(x, r, w),
    "jacrev": lambda f, *inputs: torch.func.jacrev(f, (0, 2))(*inputs),
    "jvp": lambda f, *inputs: torch.func.jvp(f, inputs, inputs),
    "forward_ad": tangents,
    "batched_gradients": lambda f, *inputs: torch.autograd.functional.jacobian(f, inputs, vectorize=True),
    "checkpoint": lambda f, *inputs: outputs_and_gradients(
        functools.partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False), *inputs
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_give_the_formulas_results(transform):
    name, run = "add_rms_norm_f32", TRANSFORMS[transform]
    inputs = inputs_of(name, torch.float32, (2, 3, 8))
    torch.testing.assert_close(
        run(ours(name), *inputs), run(exact(name), *inputs), check_dtype=False, atol=1e-5, rtol=0
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.op = nn.Parameter(torch.randn(8)), ops.add_rms_norm_f32

    def forward(self, x):
        total, y = self.op(x, x, self.weight, eps=EPS)
        y = ops.adaptive_layer_norm(y, shift=total[:, :1], eps=1)
        return y, ops.layer_norm_i8(y, self.weight, None, EPS)[1], ops.add_rms_norm_i8(x, y, eps=EPS)[0]


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.jit._trace.trace(model, x),  # torch 2.16 has no public name for it
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "strict_export", "jit", "fx"],
)
def test_a_captured_graph_has_only_torchs_operators(capture):
    model, x = Model(), torch.randn(2, 3, 8)
    captured = capture(model, torch.randn_like(x))
    with counting() as ran:
        got = captured(x)
    assert ran == {}
    torch.testing.assert_close(got, model(x))


@pytest.mark.parametrize("backend, dynamic", [("aot_eager", True), ("inductor", False)])
def test_compile_calls_the_kernels_without_a_graph_break(backend, dynamic):
    model, x = Model(), torch.randn(2, 3, 8)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)
    with counting() as ran:
        got = outputs_and_gradients(lambda x: compiled(x)[0], x, parameters=[model.weight])
    assert {*both("add_rms_norm_f32"), *both("adaptive_layer_norm"), "layer_norm_i8_forward"} <= set(ran)
    torch.testing.assert_close(got, outputs_and_gradients(lambda x: model(x)[0], x, parameters=[model.weight]))


def test_other_dtypes_and_devices_run_as_the_formula():
    inputs = inputs_of("gated_rms_norm", torch.float64)
    with counting() as ran:
        torch.testing.assert_close(ours("gated_rms_norm")(*inputs), exact("gated_rms_norm")(*inputs))
        q, scale = ops.layer_norm_i8(torch.empty(2, 3, 8, device="meta"), eps=EPS, normalized_rank=2)
    assert (ran, q.dtype, q.is_meta, scale.shape) == ({}, torch.int8, True, (2, 1, 1))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "error, message, change",
    [
        (RuntimeError, r"gate has shape \(1, 8\)", lambda x: {"gate": x[:1]}),
        (RuntimeError, r"weight has shape \(1,\)", lambda x: {"weight": x[0, :1]}),
        (RuntimeError, r"weight has shape \(3, 8\)", lambda x: {"weight": x[:3]}),
        (RuntimeError, "weight has dtype torch.float16", lambda x: {"weight": x[0].half()}),
        (RuntimeError, "gate has dtype torch.int64", lambda x: {"gate": x.long()}),
        (RuntimeError, "x has dtype torch.int32", lambda x: {"x": x.int()}),
        (RuntimeError, "weight is on", lambda x: {"weight": torch.ones(8, device="cpu" if x.is_meta else "meta")}),
        (RuntimeError, "normalized_rank is 0", lambda x: {"normalized_rank": 0}),
        (TypeError, "gate is a NoneType", lambda x: {"gate": None}),
        (TypeError, "eps is a Tensor", lambda x: {"eps": x[0, 0]}),
    ],
)
def test_kernel_and_fallback_refuse_alike(error, message, change, device):
    x = torch.ones(4, 8, device=device)
    with pytest.raises(error, match=message):
        ops.gated_rms_norm(**{"x": x, "gate": x, "eps": EPS} | change(x))


def test_misaligned_and_strided_inputs_give_the_same_bits():
    def misaligned(tensor):
        return torch.frombuffer(bytearray(b"\0" + tensor.numpy().tobytes()), dtype=tensor.dtype, offset=1)

    x, gate, weight = inputs_of("gated_rms_norm", torch.float32, (8, 8))
    wanted = outputs_and_gradients(ours("gated_rms_norm"), x, gate, weight)
    others = x.t().contiguous().t(), misaligned(gate.t()).view(8, 8).t(), misaligned(weight)
    torch.testing.assert_close(outputs_and_gradients(ours("gated_rms_norm"), *others), wanted, rtol=0, atol=0)


def test_no_rows_give_gradients_of_zero():
    y, dx, dweight = outputs_and_gradients(ours("rms_norm_gemma"), torch.ones(0, 8), torch.ones(8))
    assert (y.shape, dx.shape, dweight.tolist()) == ((0, 8), (0, 8), [0] * 8)


def test_record_shapes_names_the_op(tmp_path):
    with normkiln.torch.record_shapes(tmp_path / "shapes.json"):
        outputs_and_gradients(ours("rms_norm_gemma"), *inputs_of("rms_norm_gemma", torch.bfloat16))
    shape = {"rows": 15, "width": 70, "dtype": "bf16", "op": "rms_norm_gemma", "parameters": "same"}
    recorded = json.loads((tmp_path / "shapes.json").read_text())["shapes"]
    assert recorded == [shape | {"pass": "forward"}, shape | {"pass": "backward"}]


def test_the_example_trains_on_the_kernels(tmp_path):
    generate(tmp_path / "libmine.so", json.loads((EXAMPLE / "my_op.json").read_text()))
    run = subprocess.run([sys.executable, EXAMPLE / "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    *losses, kernels = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert losses[-1] < losses[0] / 4 and kernels == 102


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32], ids=str)
def test_an_either_input_takes_both_dtypes_on_every_route(stream, tmp_path):
    file = json.loads((EXAMPLE.parents[1] / "tests/either/add_norm.json").read_text())
    op = getattr(normkiln.torch.load(generate(tmp_path / "lib.so", file, dtypes="bf16")), file["name"])
    inputs = torch.randn(3, 40).bfloat16(), torch.randn(3, 40).to(stream), torch.randn(40)

    def stock(x, residual, weight):
        total = x + residual
        return total, (nn.functional.rms_norm(total.float(), [40], eps=EPS).bfloat16() * weight).bfloat16()

    torch.compiler.reset()
    call, wanted = lambda *inputs: op(*inputs, EPS), outputs_and_gradients(stock, *inputs)
    routes = [
        (call, 2),
        (torch.compile(call, backend="aot_eager", fullgraph=True), 2),
        (torch.vmap(call, (0, 0, None)), 0),
    ]
    for route, kernels in routes:
        with counting() as ran:
            got = outputs_and_gradients(route, *inputs)
        assert sum(ran.values()) == kernels
        torch.testing.assert_close(got, wanted, rtol=0.03, atol=0.03)


def test_an_output_that_leaves_a_compiled_graph_unused_adds_nothing():
    x = torch.tensor([[-torch.inf, 1, 2, 3]], requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ops.add_rms_norm_f32(x, torch.zeros(1, 4), None, EPS), backend="aot_eager")
    assert torch.autograd.grad(compiled(x)[0].sum(), x)[0].tolist() == [[1] * 4]


def test_a_gradient_of_zero_still_reaches_an_op_without_a_backward():
    x = torch.randn(2, 8, requires_grad=True)
    for route in ours, as_formula:
        with pytest.raises(RuntimeError, match="has no backward"):
            (route("add_rms_norm_i8")(x, x, None)[0] * 0).sum().backward()


def test_a_pickled_op_refuses_a_library_that_now_has_another_formula(tmp_path):
    file = json.loads((EXAMPLE / "my_op.json").read_text())
    pickled = pickle.dumps(normkiln.torch.load(generate(tmp_path / "lib.so", file)).add_norm_gate)
    assert pickle.loads(pickled).__name__ == "add_norm_gate"
    generate(tmp_path / "lib.so", file | {"formula": [*file["formula"][:-1], file["formula"][-1] + " * 2"]})
    with pytest.raises(ValueError, match="another formula"):
        pickle.loads(pickled)
