"""Our kernels in the place of torch's give what torch's give."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch_support import DTYPES, both, counting, layout, outputs_and_gradients, running

import normkiln.torch

aten = torch.ops.aten
OP_INFOS = pytest.mark.parametrize(
    "info",
    [
        info
        for info in op_db
        if info.name in ("native_layer_norm", "nn.functional.layer_norm", "nn.functional.rms_norm")
    ],
    ids=lambda info: info.name,
)


def run_sample(info, sample, dtype):
    values = [sample.input, *sample.args]
    places = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
    others = []

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        result = info(*(given.get(i, value) for i, value in enumerate(values)), **sample.kwargs)
        y, *others[:] = result if isinstance(result, tuple) else (result,)
        return y

    return *outputs_and_gradients(call, *(values[i].to(dtype) for i in places)), *others


@OP_INFOS
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_samples_of_torch_give_its_layouts_and_the_values_of_float64(info, dtype):
    samples = list(info.sample_inputs("cpu", dtype))
    samples += [sample.noncontiguous() for sample in samples]
    with running(*both("rms_norm" if "rms" in info.name else "layer_norm")):
        results = [run_sample(info, sample, dtype) for sample in samples]
    for sample, ours in zip(samples, results, strict=True):
        assert list(map(layout, ours)) == list(map(layout, run_sample(info, sample, dtype)))
        for actual, exact in zip(ours, run_sample(info, sample, torch.float64), strict=True):
            # In 16 bits, rstd and the result are each rounded.
            share = max(2 * torch.finfo(dtype).eps, 1e-12 if dtype == torch.float64 else 1e-5)
            size = exact.nan_to_num().abs().max().item() if exact.numel() else 0
            torch.testing.assert_close(actual.double(), exact, rtol=0, atol=share * max(size, 1), equal_nan=True)


def raised_by(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.type, str(caught.value).partition("\n")[0]


def assert_same_error(call):
    stock = raised_by(call)
    with running():
        assert raised_by(call) == stock


@OP_INFOS
def test_the_bad_samples_of_torch_raise_its_errors(info):
    source = info if info.error_inputs_func else next(i for i in op_db if i.name == "native_layer_norm")
    samples = [bad.sample_input for bad in source.error_inputs("cpu")]
    assert samples
    for sample in samples:
        assert_same_error(lambda s=sample: info(s.input, *s.args, **s.kwargs))


X, ROW, ONE = torch.ones(3, 4), torch.ones(4), torch.ones(3, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.layer_norm(X.long(), [4]),
        lambda: F.layer_norm(X.cfloat(), [4]),
        lambda: F.rms_norm(X.long(), [4]),
        lambda: F.layer_norm(X, [4], ROW.double()),
        lambda: F.layer_norm(X.half(), [4], ROW, ROW.half()),
        lambda: F.layer_norm(X.half(), [4], ROW.half(), ROW),
        lambda: F.layer_norm(X, [4], X),
        lambda: F.layer_norm(X, [1] * 70),
        lambda: F.layer_norm(ROW.expand(2**52, 4), [4]),
        lambda: aten.native_layer_norm_backward(X, X, [5], ONE, ONE, ROW, ROW, [True] * 3),
    ],
)
def test_other_errors_keep_their_type_and_message(call):
    assert_same_error(call)


def test_an_error_keeps_its_type_through_autograd():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, dy: F.layer_norm(dy.long(), [4]))

    assert_same_error(lambda: Failing.apply(X.clone().requires_grad_()).sum().backward())


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=["no rows", "no columns"])
def test_empty_tensors_go_to_torch(norm, shape):
    x, weight = torch.randn(shape), torch.randn(shape[-1])
    with running():
        ours = outputs_and_gradients(lambda x, w: norm(x, shape[-1:], w), x, weight)
    torch.testing.assert_close(ours, outputs_and_gradients(lambda x, w: norm(x, shape[-1:], w), x, weight))


def test_parameters_at_odd_addresses_as_in_a_mapped_file_run_our_kernels():
    x, aligned = torch.randn(3, 8), torch.randn(2, 8)
    odd = torch.frombuffer(bytearray(b"-" + aligned.numpy().tobytes()), dtype=torch.float32, offset=1).view(2, 8)
    assert odd.data_ptr() % 4 != 0
    with running(*both("layer_norm")):
        ours = outputs_and_gradients(lambda x, *parameters: F.layer_norm(x, [8], *parameters), x, *odd)
    stock = outputs_and_gradients(lambda x, *parameters: F.layer_norm(x, [8], *parameters), x, *aligned)
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_expanded_dy_of_a_sum_gives_the_bits_of_a_dense_one(dtype):
    x, weight = torch.randn(2, 3, 5, 7).to(dtype).requires_grad_(), torch.randn(5, 7).to(dtype).requires_grad_()
    dy = torch.tensor(0.3, dtype=dtype).expand_as(x)
    with running(*both("layer_norm")):
        results = [torch.autograd.grad(F.layer_norm(x, [5, 7], weight), [x, weight], d) for d in (dy, dy.contiguous())]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_rank_over_our_limit_goes_to_torch():
    x = torch.randn(4)
    with running():
        y = F.layer_norm(x.view([1] * 64 + [4]), [4])
    assert torch.equal(y.view(4), F.layer_norm(x, [4]))


@pytest.mark.parametrize("mask", [(True, False, False), (False, True, False), (False, False, True)])
def test_gradients_that_are_not_wanted_are_none(mask):
    x = torch.randn(3, 4)
    arguments = X, x, [4], *aten.native_layer_norm(x, [4], ROW, ROW, 1e-5)[1:], ROW, ROW, mask
    with running("layer_norm_backward"):
        ours = aten.native_layer_norm_backward(*arguments)
    torch.testing.assert_close(ours, aten.native_layer_norm_backward(*arguments))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_statistics_are_those_of_f32_rounded_to_nearest(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = torch.stack([values, values.roll(1)], 1)  # each mean is a tie
    x = torch.cat([x, torch.stack([values, values[torch.randperm(2**16)]], 1)])
    with running("layer_norm_forward"):
        narrow = aten.native_layer_norm(x, [2], None, None, 1e-12)[1:]
        wide = aten.native_layer_norm(x, [2], torch.ones(2), None, 1e-12)[1:]
    torch.testing.assert_close(narrow, [tensor.to(dtype) for tensor in wide], rtol=0, atol=0, equal_nan=True)
    assert wide[0].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_backward_reads_every_16_bit_statistic_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    x, dy = torch.randn(2, 2**16, 4).to(dtype)
    with running("layer_norm_backward"):
        narrow, wide = (
            aten.native_layer_norm_backward(dy, x, [4], 0 * x[:, :1].to(t), values.to(t), None, None, [1, 0, 0])[0]
            for t in (dtype, torch.float32)
        )
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_with_16_bit_statistics_the_backward_loses_only_the_rounding_of_rstd(dtype):
    eps = torch.finfo(dtype).eps
    x, dy = (torch.randn(64, 256) + 1 / eps).to(dtype), torch.randn(64, 256).to(dtype) + 1
    weight = torch.ones(256, dtype=dtype)
    with running(*both("layer_norm")):
        _, mean, rstd = aten.native_layer_norm(x, [256], weight, None, 1e-5)
        ours = aten.native_layer_norm_backward(dy, x, [256], mean, rstd, weight, None, [True, True, False])[:2]
    x, dy, weight = x.double(), dy.double(), weight.double()
    exact_mean = x.mean(1, keepdim=True)
    assert mean.dtype == dtype and (mean - exact_mean).abs().max() > 0.05  # which would spoil the gradients
    exact = aten.native_layer_norm_backward(dy, x, [256], exact_mean, rstd.double(), weight, None, [True, True, False])
    torch.testing.assert_close([tensor.double() for tensor in ours], exact[:2], rtol=eps / 2, atol=1e-4)


def test_the_threads_of_torch_change_no_bit():
    x, weight, threads, results = torch.randn(4099, 257), torch.randn(257), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        with running(*both("layer_norm")):
            results.append(outputs_and_gradients(lambda x, w: F.layer_norm(x, [257], w), x, weight))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(results[1][0], F.layer_norm(x, [257], weight))


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.parametrize("rows", [3, 0], ids=["ours", "stock"])
def test_no_tensor_is_leaked(norm, rows):
    x, weight = torch.randn(rows, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    with normkiln.torch.enable(), counting() as ran:
        y = norm(x, [4], weight)
        y.sum().backward()
    assert len(ran) == (2 if rows else 0)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, weight, y, x.grad, weight.grad)]
    del x, weight, y
    assert [storage() for storage in storages] == [None] * 5
