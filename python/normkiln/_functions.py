"""The public functions on arrays."""

import numpy as np

from normkiln._call import Array, Pass, Shape, Tensor, as_array

_FORWARD_NAMES = {"y": "out", "sum": "sum_out", "mean": "mean_out", "rstd": "rstd_out"}
_LAYER_NORM = Pass("layer_norm", "forward", ["y"], _FORWARD_NAMES)
_RMS_NORM = Pass("rms_norm", "forward", ["y"], _FORWARD_NAMES)
_LAYER_NORM_BACKWARD = Pass("layer_norm", "backward", ["dx", "dweight", "dbias"], {"dx": "out"})
_RMS_NORM_BACKWARD = Pass("rms_norm", "backward", ["dx", "dweight"], {"dx": "out"})


def layer_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
    mean_out: Tensor | None = None,
    rstd_out: Tensor | None = None,
    threads: int = 1,
) -> Array:
    """Returns (x - mean) / sqrt(variance + eps) * weight + bias, over the last dimensions, which are normalized_shape.

    With `residual` it normalises x + residual, and writes that sum to `sum_out` if given. `out` and `sum_out` may each
    be x or the residual. `mean_out` and `rstd_out` receive one value a row, for the backward. The result is a NumPy
    array, which shares the memory of `out` if that is given.
    """
    tensors = {
        "x": x,
        "residual": residual,
        "weight": weight,
        "bias": bias,
        "out": out,
        "sum_out": sum_out,
        "mean_out": mean_out,
        "rstd_out": rstd_out,
    }
    return _LAYER_NORM.run(tensors, _number(eps), normalized_shape, threads)[0]


def rms_norm(
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
    rstd_out: Tensor | None = None,
    threads: int = 1,
) -> Array:
    """Returns x / sqrt(mean(x ** 2) + eps) * weight. The other arguments are those of layer_norm.

    As in PyTorch, eps is by default the machine epsilon of float32, or of float64 for float64.
    """
    x = as_array("x", x)
    tensors = {"x": x, "residual": residual, "weight": weight, "out": out, "sum_out": sum_out, "rstd_out": rstd_out}
    return _RMS_NORM.run(tensors, _rms_eps(x, eps), normalized_shape, threads)[0]


def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mean: Tensor | None = None,
    rstd: Tensor | None = None,
    dsum: Tensor | None = None,
    out: Tensor | None = None,
    threads: int = 1,
) -> tuple[Array, Array, Array]:
    """Returns dx, dweight and dbias. The last two have the weight's dtype, or without a weight x's.

    Without `mean` and `rstd` it computes them again. After a forward with a residual, x is the sum, `dsum` is the
    gradient that arrives through that sum, and dx is the gradient of both addends. `out` takes dx, and may be dy or
    dsum.
    """
    tensors = {"dy": dy, "x": x, "weight": weight, "mean": mean, "rstd": rstd, "dsum": dsum, "out": out}
    dx, dweight, dbias = _LAYER_NORM_BACKWARD.run(tensors, _number(eps), normalized_shape, threads)
    return dx, dweight, dbias


def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    rstd: Tensor | None = None,
    dsum: Tensor | None = None,
    out: Tensor | None = None,
    threads: int = 1,
) -> tuple[Array, Array]:
    """Returns dx and dweight. The arguments are those of layer_norm_backward."""
    x = as_array("x", x)
    tensors = {"dy": dy, "x": x, "weight": weight, "rstd": rstd, "dsum": dsum, "out": out}
    dx, dweight = _RMS_NORM_BACKWARD.run(tensors, _rms_eps(x, eps), normalized_shape, threads)
    return dx, dweight


def _number(eps: float | None) -> float:
    if eps is None:
        raise TypeError("eps is None; expected a number")
    return eps


def _rms_eps(x: Array, eps: float | None) -> float:
    if eps is not None:
        return eps
    return 2.0**-52 if x.dtype == np.float64 else 2.0**-23
