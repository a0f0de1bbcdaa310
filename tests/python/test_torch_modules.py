"""AddLayerNorm and LayerNorm2d."""

import copy
import pickle
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from op_support import assert_near, stored
from torch import nn
from torch_support import (
    DTYPES,
    HAS_TORCHSCRIPT,
    autocast_as_on_cuda,
    both,
    counting,
    outputs_and_gradients,
    randomised,
)

from normkiln.torch import AddLayerNorm, AddRMSNorm, LayerNorm2d, fallback_counts, ops, strict
from normkiln.torch._call.op import NORMS

SHAPE = (2, 6, 100, 6)  # with enough rows to train on our kernels
MODULES = pytest.mark.parametrize("kind, inputs", [(AddLayerNorm, 2), (LayerNorm2d, 1)])
KERNELS = {AddLayerNorm: both("add_layer_norm"), LayerNorm2d: both("layer_norm_2d")}


def plainly(norm):
    """The same with torch's operators. A sum in a wider dtype is rounded to that of x, as ours is."""

    def function(x, residual=None, rounded_to=None):
        if residual is None:
            return nn.LayerNorm.forward(norm, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        total = x + residual
        if rounded_to is not None:
            total = total + (total.to(rounded_to) - total).detach()
        return nn.LayerNorm.forward(norm, total), total

    return function


@MODULES
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_a_module_with_the_state_of_a_layer_norm_gives_its_results(kind, inputs, dtype, options):
    stock = randomised(nn.LayerNorm(6, 0.01, dtype=dtype, **options))
    norm, xs = kind(6, 0.01, dtype=dtype, **options), torch.randn(inputs, *SHAPE).to(dtype)
    norm.load_state_dict(stock.state_dict())
    with counting() as ran:
        ours = outputs_and_gradients(norm, *xs, parameters=norm.parameters())
    assert ran == dict.fromkeys(KERNELS[kind], 1)
    plain = plainly(stock.double())
    exact = outputs_and_gradients(lambda *xs: plain(*xs, rounded_to=dtype), *xs.double(), parameters=stock.parameters())
    assert all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in ours)
    arithmetic = 1e-12 if dtype == torch.float64 else 1e-5
    rounding = torch.finfo(dtype).eps / 2
    torch.testing.assert_close([t.double() for t in ours], exact, rtol=arithmetic + rounding, atol=arithmetic)


@MODULES
def test_gradcheck_and_gradgradcheck(kind, inputs):
    norm = kind(3, dtype=torch.float64)
    shapes = [(3,), (3,)] + [(1, 3, 2, 3)] * inputs
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(weight, bias, *xs):
        return torch.func.functional_call(norm, {"weight": weight, "bias": bias}, xs)

    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize("name, order", [("add_layer_norm", []), ("layer_norm_2d", [0, 3, 1, 2])])
@pytest.mark.parametrize("dtype, affine", [(torch.float32, True), (torch.bfloat16, False)])
def test_the_operators_pass_opcheck(name, order, dtype, affine):
    elements = [torch.randn(2, 6, 5, 3, dtype=dtype).permute(0, 2, 3, 1) for _ in range(1 + ("add" in name))]
    tensors = [*elements, *(torch.randn(6, dtype=dtype) if affine else None for _ in range(2)), None]
    arguments = NORMS[name].key, 1, order, [t if t is None else t.requires_grad_() for t in tensors], [1e-5], False
    assert set(torch.library.opcheck(torch.ops.normkiln.forward.default, arguments).values()) == {"SUCCESS"}


@MODULES
def test_the_transforms_of_torch_func_work(kind, inputs):
    norm, xs = randomised(kind(6)), torch.randn(inputs, 3, *SHAPE)

    def each(function):
        return torch.vmap(torch.func.grad(lambda *xs: function(*xs)[0].sin().sum()))(*xs)

    torch.testing.assert_close(each(norm), each(plainly(norm)))


@MODULES
def test_other_devices_work(kind, inputs):
    on_meta = kind(6, device="meta")(*torch.empty(inputs, *SHAPE, device="meta"))
    assert (on_meta[0] if kind is AddLayerNorm else on_meta).shape == SHAPE
    with pytest.raises(RuntimeError, match="expected device"):
        kind(6, device="meta")(*torch.randn(inputs, *SHAPE))


@pytest.fixture
def new_tensors_hold_nan():
    torch._C._set_deterministic_algorithms(True)  # the public function would import all of Inductor
    yield
    torch._C._set_deterministic_algorithms(False)


@MODULES
@pytest.mark.usefixtures("new_tensors_hold_nan")
@pytest.mark.parametrize("shape", [(0, 6, 5, 6), (2, 6, 0, 6), (2, 0, 5, 0)], ids=str)
def test_empty_tensors_give_gradients_of_zero(kind, inputs, shape):
    assert torch.empty_strided([6], [1]).isnan().all()
    norm = kind(shape[1])
    *_, dbias = outputs_and_gradients(norm, *torch.empty(inputs, *shape), parameters=norm.parameters())
    assert torch.equal(dbias, torch.zeros(shape[1]))


@MODULES
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["export", "strict export", "fx"] + ["jit"] * HAS_TORCHSCRIPT)
def test_an_exported_or_traced_model_needs_no_normkiln(kind, inputs, way):
    norm, xs = randomised(kind(6)), tuple(torch.randn(SHAPE) for _ in range(inputs))
    if way == "fx":
        traced = torch.fx.symbolic_trace(norm)
    elif way == "jit":
        traced = torch.jit.trace(norm, xs)
    else:
        traced = torch.export.export(norm, xs, strict=way == "strict export").module()
    assert "ops.normkiln" not in str(traced.graph) and "normkiln::" not in str(traced.graph)
    torch.testing.assert_close(traced(*xs), norm(*xs))


@MODULES
def test_a_module_can_be_copied_and_pickled(kind, inputs):
    norm, xs = randomised(kind(6)), torch.randn(inputs, *SHAPE)
    for twin in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        torch.testing.assert_close(twin(*xs), norm(*xs), rtol=0, atol=0)
    assert b"normkiln.torch._" not in pickle.dumps(norm)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "residual",
    [torch.randn(6), torch.randn(SHAPE).to(torch.int8), torch.randn(SHAPE).as_subclass(Subclass), 0],
    ids=["broadcast", "i8", "subclass", "number"],
)
def test_a_residual_unlike_x_is_added_as_torch_adds_it(residual):
    norm, x = randomised(AddLayerNorm(6)), torch.randn(SHAPE)
    with counting() as ran:
        torch.testing.assert_close(norm(x, residual), plainly(norm)(x, residual), rtol=0, atol=0)
    assert not ran


@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_either_result_alone_has_its_gradient(used):
    norm, (x, residual) = randomised(AddLayerNorm(6)), torch.randn(2, *SHAPE)
    ours, stock = (outputs_and_gradients(lambda r, f=f: f(x, r)[used], residual) for f in (norm, plainly(norm)))
    torch.testing.assert_close(ours, stock)


def test_the_sum_of_constants_needs_no_gradient():
    norm, xs = randomised(AddLayerNorm(6)), torch.randn(2, *SHAPE)
    assert not norm(*xs)[1].requires_grad
    ours, stock = (torch.autograd.grad(f(*xs)[0].sin().sum(), norm.weight) for f in (norm, plainly(norm)))
    torch.testing.assert_close(ours, stock)


def test_channels_last_stays_channels_last_and_runs_our_kernels():
    norm, x = randomised(LayerNorm2d(6)), torch.randn(2, 6, 20, 30).to(memory_format=torch.channels_last)
    with counting() as ran:
        ours = outputs_and_gradients(norm, x, parameters=norm.parameters())
    assert ours[0].stride() == x.stride() and set(ran) == set(KERNELS[LayerNorm2d])
    torch.testing.assert_close(ours, outputs_and_gradients(norm, x.contiguous(), parameters=norm.parameters()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("affine", [True, False])
def test_add_rms_norm_gives_the_results_of_an_add_and_an_rms_norm(dtype, affine):
    norm, xs = randomised(AddRMSNorm(6, elementwise_affine=affine, dtype=dtype)), torch.randn(2, *SHAPE).to(dtype)
    with counting() as ran:
        ours = outputs_and_gradients(norm, *xs, parameters=norm.parameters())
    assert ran == dict.fromkeys(both("add_rms_norm"), 1)
    stock = outputs_and_gradients(
        lambda x, r: (nn.RMSNorm.forward(norm, t := x + r), t), *xs, parameters=norm.parameters()
    )
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5 if dtype == torch.float32 else 1e-12)
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


@MODULES
def test_a_failed_allocation_is_torchs_own_error(kind, inputs):
    with pytest.raises(RuntimeError, match="can't allocate memory"), torch.no_grad():
        kind(6)(*[torch.ones(()).expand(2**44, 6, 5, 6)] * inputs)


def test_bad_input_is_a_runtime_error_that_names_the_cause():
    x = torch.randn(SHAPE)
    with pytest.raises(RuntimeError, match=r"x has shape \(6, 100, 6\); expected \(N, C, H, W\)"):
        LayerNorm2d(6)(x[0])
    with pytest.raises(RuntimeError, match=r"\(5,\)"):
        LayerNorm2d(5)(x)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        AddLayerNorm(5)(x, x)
    with pytest.raises(RuntimeError, match="mixed dtype"):
        AddLayerNorm(6, dtype=torch.float64)(x, x)


ADD_MODULES = pytest.mark.parametrize("kind, name", [(AddLayerNorm, "add_layer_norm"), (AddRMSNorm, "add_rms_norm")])


def unfused(norm):
    return lambda x, residual: (type(norm).__base__.forward(norm, total := x + residual), total)


@ADD_MODULES
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str)
@pytest.mark.parametrize("way", ["eager", "autocast", "compiled"])
def test_an_f32_stream_beside_a_narrow_branch_runs_our_kernels_with_torchs_dtypes(kind, name, dtypes, way):
    norm, xs = randomised(kind(6)), [torch.randn(SHAPE).to(dtype) for dtype in dtypes]
    torch.compiler.reset()
    ours = torch.compile(norm, backend="aot_eager", fullgraph=True) if way == "compiled" else norm
    with torch.autocast("cpu", enabled=way == "autocast"), counting() as ran, strict():
        got = outputs_and_gradients(ours, *xs, parameters=norm.parameters())
    assert ran == dict.fromkeys(both(name), 1)
    torch.testing.assert_close(got, outputs_and_gradients(unfused(norm), *xs, parameters=norm.parameters()))


@pytest.mark.parametrize("kind, name", [(AddLayerNorm, "layer_norm"), (AddRMSNorm, "rms_norm")])
def test_an_autocast_that_widens_norms_gets_our_kernels_and_its_dtypes(kind, name):
    norm, xs = randomised(kind(6)), torch.randn(2, *SHAPE).bfloat16()
    with autocast_as_on_cuda():
        with counting() as ran, strict():
            got = outputs_and_gradients(norm, *xs, parameters=norm.parameters())
        stock = outputs_and_gradients(unfused(norm), *xs, parameters=norm.parameters())
    assert ran == dict.fromkeys(both(name), 1) and got[0].dtype == torch.float32
    assert [t.dtype for t in got] == [t.dtype for t in stock]

    def exact(x, residual):
        return kind.__base__.forward(norm, total := stored(x + residual, torch.bfloat16)), total

    wanted = outputs_and_gradients(exact, *xs.double(), parameters=norm.double().parameters())
    for result, value in zip(got, wanted, strict=True):
        assert_near(result, value, result.dtype)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_of_few_rows_passes_its_own_check():
    norm, x = AddLayerNorm(8), torch.randn(3, 8)
    torch.testing.assert_close(torch.jit._trace.trace(norm, (x, x + 1))(x, x), norm(x, x))


@ADD_MODULES
def test_under_vmap_a_large_row_is_right_or_nan(kind, name):
    x = torch.tensor([[3e19, -3e19, 1e19, 2e19]])
    wanted = kind(4).double()(x.double(), 0 * x.double())[0]
    torch.testing.assert_close(torch.vmap(kind(4))(x, 0 * x)[0], wanted.float())


def test_each_fallback_is_counted_by_its_reason_and_strict_raises_it():
    norm, x = AddLayerNorm(6), torch.randn(SHAPE)
    calls = {
        "of a subclass": lambda: norm(x, x.as_subclass(Subclass)),
        "mix of shapes": lambda: norm(x, x[0]),
        "a tracer, a transform or a mode": lambda: torch.vmap(norm)(x, x),
        "neither on the CPU": lambda: AddRMSNorm(6, device="meta")(x.to("meta"), x.to("meta")),
        "no kernel for this dtype": lambda: ops.rms_norm_llama(x.double(), eps=1e-6),
        "small LayerNorm": lambda: norm(x[0, 0, :1], x[0, 0, :1]),
    }
    for words, call in calls.items():
        before = Counter(fallback_counts())
        call(), call()
        ((reason, count),) = (Counter(fallback_counts()) - before).items()
        assert words in reason and count == 2
        with strict(), nullcontext() if "small" in words else pytest.raises(RuntimeError, match=words):
            call()
    with strict():
        norm(x, x)[0].sum().backward()
