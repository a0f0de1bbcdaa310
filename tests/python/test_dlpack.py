"""The functions on tensors of other libraries."""

import datetime
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference import assert_same_bits, random

import normkiln


class Foreign:
    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class BeforeVersions(Foreign):
    def __dlpack__(self):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [Foreign, BeforeVersions])
def test_a_tensor_is_written_where_it_lies_and_then_let_go(wrap):
    x = random((6, 40))[1:, ::2]
    expected, references = normkiln.layer_norm(x, 20), sys.getrefcount(x)
    y = normkiln.layer_norm(wrap(x), 20, out=Foreign(x))
    assert_same_bits(x, expected)
    assert np.shares_memory(y, x) and sys.getrefcount(x) > references
    del y
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("name", ["out", "sum_out", "mean_out", "rstd_out", "dx"])
def test_a_capsule_that_cannot_say_if_it_is_immutable_is_never_written(name):
    x = random((6, 40))
    target = np.zeros(6 if name in ("mean_out", "rstd_out") else x.shape, x.dtype)
    with pytest.raises(ValueError, match="out is read-only.*before 1.0"):
        if name == "dx":
            normkiln.rms_norm_backward(x, x, 40, out=BeforeVersions(target))
        else:
            normkiln.layer_norm(x, 40, residual=x, **{name: BeforeVersions(target)})
    assert not target.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_torch_tensors_work_in_every_dtype(dtype):
    x, weight, out = torch.randn(48, 5).to(dtype).T, torch.randn(48).to(dtype), torch.empty(5, 48, dtype=dtype)
    normkiln.layer_norm(x, x.shape[1:], weight, out=out)
    torch.testing.assert_close(out, torch.layer_norm(x.double(), [48], weight.double()).to(dtype))
    y = normkiln.layer_norm(x, 48, weight)
    assert f"torch.{y.dtype}" == str(dtype)
    assert_same_bits(y.astype(float), out.double().numpy())
    assert normkiln.layer_norm(x[:0], 48).shape == (0, 48)


def test_what_cannot_be_used_is_named():
    x = random((2, 4))
    with pytest.raises(ValueError, match="x is not in the CPU's memory"):
        normkiln.layer_norm(Foreign(x, device=2), 4)
    with pytest.raises(TypeError, match="weight has dtype torch.int64"):
        normkiln.layer_norm(x, 4, torch.arange(4))
    with pytest.raises(ValueError, match="x is a lazily negated view"):
        normkiln.layer_norm(torch.randn(2, 4, dtype=torch.cfloat).conj().imag, 4)
    with pytest.raises(TypeError, match="x exports a capsule that is not of DLPack"):
        normkiln.layer_norm(Foreign(SimpleNamespace(__dlpack__=lambda **_: datetime.datetime_CAPI)), 4)
    copying = SimpleNamespace(__dlpack__=functools.partial(x.__dlpack__, copy=True))
    with pytest.raises(ValueError, match="out is read-only"):
        normkiln.layer_norm(x, 4, out=Foreign(copying))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        normkiln.layer_norm(x, 4, out=Foreign(x))
