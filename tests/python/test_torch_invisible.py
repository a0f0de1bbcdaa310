"""With enable() and with patch(), torch's own samples give stock's dtypes, strides, values and graphs."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_support import HAS_TORCHSCRIPT, both, counting, layout, outputs_and_gradients, randomised, running

from normkiln.torch import AddLayerNorm, LayerNorm2d, disable, enable, patch


def gradient(f, x, **options):
    x = x if x.requires_grad else x.detach().requires_grad_()
    return torch.autograd.grad(f(x).sin().sum(), x, **options)[0]


def with_tangent(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


def batched_gradients(f, x):
    y = f(x := x.detach().requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y.detach().sin()] * 2), is_grads_batched=True)


def operators(graph):
    return str([node.target for node in graph.nodes if node.op == "call_function"])


class Calling(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


TRANSFORMS = {
    "plain": lambda f, x: f(x),
    "inference": lambda f, x: torch.inference_mode()(lambda: f(x))(),
    "autocast": lambda f, x: torch.autocast("cpu")(lambda: f(x))(),
    "gradient": gradient,
    "second": lambda f, x: gradient(lambda x: gradient(f, x, create_graph=True), x),
    "batched": batched_gradients,
    "tangent": with_tangent,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos()])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "checkpoint": lambda f, x: gradient(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "make_fx": lambda f, x: operators(make_fx(lambda x: gradient(f, x))(x).graph),
    "jit": lambda f, x: str([node.kind() for node in torch.jit.trace(Calling(f), x).inlined_graph.nodes()]),
    "export": lambda f, x: operators(torch.export.export(Calling(f), (x,)).run_decompositions().graph),
}
if not HAS_TORCHSCRIPT:
    del TRANSFORMS["jit"]
SLOW = {"make_fx", "jit", "export"}


def outcome(transform, f, x):
    try:
        return tree_leaves(TRANSFORMS[transform](f, x))
    except (RuntimeError, ValueError) as error:
        return [type(error)]


def assert_alike(ours, stock):
    for got, wanted in zip(ours, stock, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        assert layout(got) == layout(wanted)
        size = max(wanted.nan_to_num().abs().max().item() if wanted.numel() else 0, 1)
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=size * (1e-9 if got.dtype == torch.float64 else 0.1), equal_nan=True
        )


def eligible(transform, samples):
    return [samples[0], samples[-1]] if transform in SLOW else samples


pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_TRANSFORM = pytest.mark.parametrize("transform", TRANSFORMS)
BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])


@EVERY_TRANSFORM
@BOTH_DTYPES
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_samples_of_an_operator_with_enable(name, dtype, transform):
    info = next(info for info in op_db if info.name == f"nn.functional.{name}")
    samples = [sample for sample in info.sample_inputs("cpu", dtype) if sample.input.numel() != 1]
    for sample in eligible(transform, samples + [sample.noncontiguous() for sample in samples]):
        if dtype == torch.bfloat16 and transform == "second" and name == "layer_norm":
            sample = sample.transform(lambda t: t.float() if isinstance(t, torch.Tensor) else t)  # stock's is noise

        def f(x, sample=sample):
            return info(x, *sample.args, **sample.kwargs)

        with enable():
            ours = outcome(transform, f, sample.input)
        assert_alike(ours, outcome(transform, f, sample.input))


@EVERY_TRANSFORM
@BOTH_DTYPES
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_the_samples_of_a_module_with_patch_and_with_enable(kind, dtype, transform):
    info = next(info for info in module_db if info.module_cls is kind)
    samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=True)
    for sample in eligible(transform, samples):
        stock = randomised(kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)).to(dtype)
        x, patched = sample.forward_input.args[0], copy.deepcopy(stock)
        assert patch(patched).replaced
        wanted = outcome(transform, stock, x)
        assert_alike(outcome(transform, patched, x), wanted)
        with enable():
            assert_alike(outcome(transform, stock, x), wanted)


@pytest.mark.parametrize("dtype, of_weight", [(torch.float32, None), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("shape, rank", [((2, 6, 8), 1), ((1, 3, 4, 5), 1), ((2, 3, 4), 2)])
def test_rms_norm_gives_stocks_strides_for_every_order_of_x_and_dy(shape, rank, dtype, of_weight):
    tensors = [
        torch.empty_permuted(shape, order, dtype=dtype).normal_() for order in itertools.permutations(range(len(shape)))
    ]
    tensors += [
        tensors[0][..., :1].expand(shape),
        tensors[0][:1].expand(shape),
        tensors[0].repeat_interleave(2, 1)[:, ::2],
    ]
    weight = torch.randn(shape[-rank:], dtype=of_weight, requires_grad=True)
    for x, dy in itertools.product(tensors, tensors[::3]):

        def results(x=x, dy=dy):
            y = F.rms_norm(x := x.detach().requires_grad_(), shape[-rank:], weight)
            return y, *torch.autograd.grad(y, [x, weight], dy)

        with running(*both("rms_norm")):
            ours = results()
        assert_alike(ours, results())


@pytest.mark.parametrize("first, then", [(enable, disable), (disable, enable)])
def test_a_checkpoint_gives_stocks_gradient_wherever_the_switch_is_turned(first, then):
    x, factor = torch.randn(3, 8, requires_grad=True), torch.randn(3, 1)

    def f(x):
        with then():
            x = F.rms_norm(x, [8]) * factor
        return F.rms_norm(x.sin(), [8]) * factor

    with first():
        loss = checkpoint(f, x, use_reentrant=False).sin().sum()
    with then(), counting() as ran:
        loss.backward()
    assert ran["rms_norm_backward"] == 1
    torch.testing.assert_close(x.grad, gradient(f, x))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_jagged_tensors_run_our_kernels(name):
    def f(values, weight):
        x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 7]))
        return (getattr(F, name)(x, [8], weight) + x).values()

    inputs = torch.randn(7, 8), torch.randn(8)
    with running(*both(name)):
        ours = outputs_and_gradients(f, *inputs)
    torch.testing.assert_close(ours, outputs_and_gradients(f, *inputs))
    with running(f"{name}_forward"), torch.inference_mode():
        torch.testing.assert_close(f(*map(torch.clone, inputs)), ours[0])


def by_autograd(f, x):
    return gradient(lambda x: gradient(lambda x: gradient(f, x, create_graph=True), x, create_graph=True), x)


def nested(*transforms):
    def third(f, x):
        def g(x):
            return f(x).sin().sum()

        for transform in transforms:
            g = (lambda inner, transform: lambda x: transform(inner)(x).sin().sum())(g, transform)
        return g(x) if len(transforms) == 3 else gradient(g, x)

    return third


def tangent_of_second(f, x):
    return with_tangent(lambda x: gradient(lambda x: gradient(f, x, create_graph=True), x), x.detach().requires_grad_())


reverse, forward = torch.func.jacrev, torch.func.jacfwd
THIRD = [by_autograd, tangent_of_second, nested(reverse, reverse, reverse), nested(forward, forward, forward)]
THIRD += [nested(reverse, forward)]


@pytest.mark.parametrize("third", THIRD, ids=["autograd", "mixed", "jacrev", "jacfwd", "hessian"])
@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("way", ["enable", "AddLayerNorm", "LayerNorm2d"])
def test_the_third_derivative_of_layer_norm_is_the_formulas(way, rows, third):
    norm = randomised({"enable": nn.LayerNorm, "AddLayerNorm": AddLayerNorm, "LayerNorm2d": LayerNorm2d}[way](3, 0.1))
    norm, x = norm.double(), torch.randn(rows, 3, dtype=torch.float64)
    f = {"AddLayerNorm": lambda x: norm(x / 2, x / 2)[0], "LayerNorm2d": lambda x: norm(x[..., None, None])[..., 0, 0]}

    def formula(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt() * norm.weight + norm.bias

    with enable() if way == "enable" else disable():
        torch.testing.assert_close(third(f.get(way, norm), x), third(formula, x))
