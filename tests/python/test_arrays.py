"""The functions on NumPy arrays."""

import multiprocessing
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from reference import DTYPES, assert_close, assert_same_bits, gradients, normalise, random

import normkiln
from normkiln._call import Pass

BOTH = pytest.mark.parametrize(
    "forward, backward",
    [(normkiln.layer_norm, normkiln.layer_norm_backward), (normkiln.rms_norm, normkiln.rms_norm_backward)],
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(100,), (4, 9)])
def test_layer_norm_follows_the_formulas(dtype, shape):
    x, dy = random((2, 3, *shape), dtype), random((2, 3, *shape), dtype, 1)
    weight, bias = random(shape, dtype, 2), random(shape, dtype, 3)
    results = normkiln.layer_norm(x, shape, weight, bias), *normkiln.layer_norm_backward(dy, x, shape, weight)
    y = normalise(x, len(shape), 1e-5, False)[0] * weight.astype(float) + bias.astype(float)
    for actual, expected in zip(results, (y, *gradients(dy, x, weight, 1e-5, False)), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm_follows_the_formulas(dtype):
    x, dy, weight = random((6, 100), dtype), random((6, 100), dtype, 1), random(100, dtype, 2)
    results = normkiln.rms_norm(x, 100, weight, 0.5), *normkiln.rms_norm_backward(dy, x, 100, weight, 0.5)
    y = normalise(x, 1, 0.5, True)[0] * weight.astype(float)
    for actual, expected in zip(results, (y, *gradients(dy, x, weight, 0.5, True)[:2]), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype, eps", [(np.float32, 2.0**-23), (np.float16, 2.0**-23), (np.float64, 2.0**-52)])
def test_rms_norm_has_the_default_eps_of_torch(dtype, eps):
    x = (random((2, 8), float) * eps**0.5).astype(dtype)
    assert_close(normkiln.rms_norm(x, 8), normalise(x, 1, eps, True)[0])


def test_parameters_in_f32_get_gradients_in_f32():
    x, dy, weight = random((6, 40), DTYPES[2]), random((6, 40), DTYPES[2], 1), random(40)
    dx, dweight, dbias = normkiln.layer_norm_backward(dy, x, 40, weight)
    assert (dx.dtype, dweight.dtype, dbias.dtype) == (x.dtype, np.float32, np.float32)
    assert_close(dweight, gradients(dy, x, weight, 1e-5, False)[1])


def test_saved_statistics_take_the_place_of_eps():
    x, dy, mean, rstd = random((5, 24)), random((5, 24), seed=1), np.empty(5, "f"), np.empty(5, "f")
    normkiln.layer_norm(x, 24, eps=0.25, mean_out=mean, rstd_out=rstd)
    assert_close(mean, x.mean(1, dtype=float))
    dx = normkiln.layer_norm_backward(dy, x, 24, mean=mean, rstd=rstd)[0]
    assert_close(dx, gradients(dy, x, np.ones(24), 0.25, False)[0])
    normkiln.rms_norm(x, 24, eps=0.25, rstd_out=rstd)
    assert_close(normkiln.rms_norm_backward(dy, x, 24, rstd=rstd)[0], gradients(dy, x, np.ones(24), 0.25, True)[0])


@BOTH
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_residual_equals_adding_first(forward, backward, dtype):
    x, residual, dy, dsum = (random((7, 50), dtype, seed) for seed in range(4))
    total = x + residual
    y = forward(x, 50, residual=residual, sum_out=residual)
    assert_same_bits(residual, total)
    assert_same_bits(y, forward(total, 50))
    dx = gradients(dy, total, np.ones(50), 1e-5, forward is normkiln.rms_norm)[0]
    assert_close(backward(dy, total, 50, eps=1e-5, dsum=dsum)[0], dx + dsum.astype(float))


@BOTH
def test_out_is_written_and_returned_even_in_place(forward, backward):
    x, dy = random((5, 33)), random((5, 33), seed=1)
    y, dx = forward(x, 33), backward(dy, x, 33)[0]
    assert backward(dy, x, 33, out=dy)[0] is dy
    assert forward(x, 33, out=x) is x
    assert_same_bits(dy, dx)
    assert_same_bits(x, y)


@pytest.mark.parametrize(
    "view", [lambda a: a[::-1, ::2], lambda a: a.T, lambda a: a[:, 3:20], lambda a: np.broadcast_to(a[0], (4, 40))]
)
def test_strides_change_no_bit(view):
    x = view(random((30, 40)))
    assert_same_bits(normkiln.layer_norm(x, x.shape[1]), normkiln.layer_norm(x.copy(), x.shape[1]))


def test_an_input_at_an_odd_address_works():
    x = random((3, 8))
    odd = np.frombuffer(b"-" + x.tobytes(), "f", offset=1).reshape(x.shape)
    assert_same_bits(normkiln.layer_norm(odd, 8, odd[0]), normkiln.layer_norm(x, 8, x[0]))


def test_channels_first_data_stays_channels_first():
    x = random((2, 12, 5, 7)).transpose(0, 2, 3, 1)
    y = normkiln.layer_norm(x, 12)
    assert y.strides == x.strides
    assert_same_bits(y, normkiln.layer_norm(x.copy(), 12))


def test_a_strided_input_is_not_copied():
    x, out = random((512, 1024))[:, ::2], np.empty((512, 512), "f")
    tracemalloc.start()
    normkiln.layer_norm(x, 512, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 100


def test_no_rows_give_gradients_of_zero(monkeypatch):
    x = np.empty((0, 8), "f")
    monkeypatch.setattr(np, "empty", lambda shape, dtype: np.full(shape, np.nan, dtype))  # fresh memory is often zero
    assert normkiln.layer_norm(x, 8).shape == (0, 8)
    assert_same_bits(normkiln.layer_norm_backward(x, x, 8)[1], np.zeros(8, "f"))


def both_passes(threads):
    x = random((4099, 257))
    return normkiln.layer_norm(x, 257, threads=threads), *normkiln.layer_norm_backward(x[::-1], x, 257, threads=threads)


@pytest.mark.parametrize("threads", [2, 3, 1000])
def test_threads_change_no_bit(threads):
    for actual, expected in zip(both_passes(threads), both_passes(1), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_uses_threads_after_its_parent_did():
    parent = both_passes(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for actual, expected in zip(pool.apply_async(both_passes, [2]).get(60), parent, strict=True):
            assert_same_bits(actual, expected)


def test_other_threads_run_during_a_call_and_see_its_threads():
    """With so long an interval, the watcher gets the GIL only when the call gives it up."""
    x, go, seen = random((2048, 2048)), threading.Event(), set()

    def watch():
        go.wait()
        while go.is_set():
            seen.update(os.listdir("/proc/self/task"))

    watcher = threading.Thread(target=watch)
    watcher.start()
    before, interval = set(os.listdir("/proc/self/task")), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        for _ in range(2000):
            normkiln.layer_norm(x, 2048, out=x, threads=2)
            if seen - before:
                break
        assert seen - before
    finally:
        go.clear()
        sys.setswitchinterval(interval)
        watcher.join()


X = random((4, 8))


@pytest.mark.parametrize(
    "error, message, arguments",
    [
        (normkiln.ShapeMismatch, r"normalized_shape is \(7,\).*\(4, 8\)", {"normalized_shape": 7}),
        (normkiln.ShapeMismatch, "normalized_shape", {"normalized_shape": ()}),
        (normkiln.ShapeMismatch, "normalized_shape", {"normalized_shape": (1, 4, 8)}),
        (normkiln.ShapeMismatch, r"weight has shape \(7\)", {"weight": X[0, :7]}),
        (normkiln.ShapeMismatch, "bias has shape", {"bias": X}),
        (normkiln.ShapeMismatch, "residual has shape", {"residual": X[0]}),
        (normkiln.ShapeMismatch, "mean_out has shape", {"mean_out": np.empty(3, "f")}),
        (normkiln.ShapeMismatch, ": out has shape", {"out": np.zeros(3, "f")}),
        (ValueError, "weight has dtype f64", {"weight": np.ones(8)}),
        (ValueError, "sum_out .* residual", {"sum_out": np.empty_like(X)}),
        (ValueError, "threads is 0", {"threads": 0}),
        (ValueError, "rstd_out is read-only", {"rstd_out": np.broadcast_to(X[0, 0], 4)}),
        (ValueError, "rstd_out has an address or strides", {"rstd_out": np.zeros(4, "b,f")["f1"]}),
        (TypeError, "x has dtype int32", {"x": X.astype("i")}),
        (TypeError, "x has dtype >f4", {"x": X.astype(">f4")}),
        (TypeError, "weight is a list", {"weight": [1.0] * 8}),
        (TypeError, "masked", {"x": np.ma.masked_less(X, 0)}),
        (TypeError, "normalized_shape is 8.0", {"normalized_shape": 8.0}),
        (TypeError, "eps is None", {"eps": None}),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(error, message, arguments):
    out = np.zeros_like(X)
    arguments = {"x": X, "normalized_shape": 8, "out": out, **arguments}
    with pytest.raises(error, match=message) as caught:
        normkiln.layer_norm(**arguments)
    assert caught.type is error
    assert not arguments["out"].any()


def test_a_shape_mismatch_is_a_value_error():
    with pytest.raises(ValueError, match="dy has shape"):
        normkiln.layer_norm_backward(X[:2], X, 8)


def test_the_backward_names_its_arguments_as_the_caller_does():
    x = X.copy()
    with pytest.raises(ValueError, match=": out overlaps x"):
        normkiln.layer_norm_backward(X, x, 8, out=x)
    with pytest.raises(ValueError, match=": mean has shape"):
        normkiln.layer_norm_backward(X, X, 8, mean=X[0], rstd=X[:, 0])
    with pytest.raises(TypeError, match="dy is a NoneType"):
        normkiln.layer_norm_backward(None, X, 8)


def test_any_output_of_a_signature_can_be_allocated():
    x = random((2, 3, 8), np.float16)
    y, mean, total = Pass("layer_norm", "forward", ["y", "mean", "sum"], {}).run({"x": x, "residual": x}, 0.5, 8, 1)
    assert_same_bits(total, x + x)
    assert_same_bits(y, normkiln.layer_norm(total, 8, eps=0.5))
    assert mean.dtype == np.float32
    assert_close(mean, total.mean(2, dtype=float))


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_results_start_at_a_cache_line_and_keep_their_order(dtype):
    x = random((3, 64, 11000), dtype).transpose(2, 0, 1)
    y = normkiln.layer_norm(x, 64)
    assert y.ctypes.data % 64 == 0
    assert y.strides == x.strides
    assert_same_bits(y[-50:], normkiln.layer_norm(x[-50:], 64))
