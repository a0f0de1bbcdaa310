"""The operators behind the modules under torch.compile, with their shapes for tracing and their gradients.

Their arguments and results are those of aten::native_layer_norm and its backward, followed by what the residual adds.
layer_norm_2d takes an (N, H, W, C) view, and lays out y and dx as (N, C, H, W).
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln.torch._direct import LAYER_NORM, Gradients, differentiate
from normkiln.torch._library import KEYS, LIBRARY, define

_FORWARD = "Tensor x, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps"
_BACKWARD = "Tensor dy, Tensor x, int[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, "
_BACKWARD += "bool[3] output_mask"


def _like(x: Tensor, channels_first: bool) -> Tensor:
    return x.new_empty(x.movedim(-1, 1).shape).movedim(1, -1) if channels_first else x.new_empty(x.shape)


def _fake_forward(x: Tensor, shape: Sequence[int], *rest: Any) -> tuple[Tensor, ...]:
    # One meta tensor is enough to bring a real call here, as from a module whose weights were never loaded.
    if any(isinstance(other, Tensor) and other.device != x.device for other in rest):
        raise RuntimeError("normkiln: the tensors are on different devices")
    *_, residual = rest
    adds = isinstance(residual, Tensor)
    rows = [*x.shape[: x.dim() - len(shape)], *(1 for _ in shape)]
    mean, rstd = (x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32)) for _ in range(2))
    return (_like(x, False), mean, rstd, _like(x, False)) if adds else (_like(x, True), mean, rstd)


def _fake_gradients(dx: Tensor, weight: Tensor | None, bias: Tensor | None, mask: Sequence[bool]) -> Gradients:
    gradients = dx, *(None if parameter is None else _like(parameter, False) for parameter in (weight, bias))
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True))


def _fake_add_backward(dy: Tensor, x: Tensor, *rest: Any) -> Gradients:
    *_, weight, bias, mask, _ = rest
    return _fake_gradients(_like(x, False), weight, bias, mask)


def _fake_2d_backward(dy: Tensor, x: Tensor, *rest: Any) -> Gradients:
    *_, weight, bias, mask = rest
    return _fake_gradients(_like(x, True), weight, bias, mask)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ctx.normalized_shape, weight, bias, ctx.eps, *_ = inputs
    _, mean, rstd, *total = output
    ctx.save_for_backward(total[0] if total else x, mean, rstd, weight, bias)
    constant_sum = total if total and not (x.requires_grad or inputs[-1].requires_grad) else []
    ctx.mark_non_differentiable(mean, rstd, *constant_sum)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, operator: Any, dy: Tensor | None, wants_dx: bool, *dsum: Tensor | None) -> Gradients:
    through_sum = dsum[0] if dsum else None
    if dy is None:
        return through_sum, None, None
    x, mean, rstd, weight, bias = ctx.saved_tensors
    mask = [wants_dx, *ctx.needs_input_grad[2:4]]
    if not torch.is_grad_enabled():
        return tuple(operator(dy, x, ctx.normalized_shape, mean, rstd, weight, bias, mask, *dsum))

    # This backward is to be differentiated too.
    formula = functools.partial(LAYER_NORM.formula, len(ctx.normalized_shape), ctx.eps)
    dx, _, dweight, dbias = differentiate(formula, (x, None, weight, bias), (mask[0], False, *mask[1:]), dy)
    return dx if dx is None or through_sum is None else dx + through_sum, dweight, dbias


def _add_backward(ctx: Any, dy: Tensor | None, _mean: None, _rstd: None, dsum: Tensor | None) -> Gradients:
    wants_dx = ctx.needs_input_grad[0] or ctx.needs_input_grad[5]
    dx, dweight, dbias = _gradients(ctx, torch.ops.normkiln.add_layer_norm_backward.default, dy, wants_dx, dsum)
    return dx, None, dweight, dbias, None, dx


def _2d_backward(ctx: Any, dy: Tensor | None, _mean: None, _rstd: None) -> Gradients:
    dx, dweight, dbias = _gradients(ctx, torch.ops.normkiln.layer_norm_2d_backward.default, dy, ctx.needs_input_grad[0])
    return dx, None, dweight, dbias, None


def _define(name: str, arguments: str, results: int, fake: Any, backward: Any = None) -> None:
    define(name, f"({arguments}) -> ({', '.join(['Tensor'] * results)})")
    for key in KEYS:
        _native.set_kernel(f"normkiln::{name}", key, True)
    torch.library.register_fake(f"normkiln::{name}", fake, lib=LIBRARY)
    if backward is not None:
        torch.library.register_autograd(f"normkiln::{name}", backward, setup_context=_save, lib=LIBRARY)


_define("add_layer_norm", f"{_FORWARD}, Tensor residual", 4, _fake_forward, _add_backward)
_define("add_layer_norm_backward", f"{_BACKWARD}, Tensor? dsum", 3, _fake_add_backward)
_define("layer_norm_2d", _FORWARD, 3, _fake_forward, _2d_backward)
_define("layer_norm_2d_backward", _BACKWARD, 3, _fake_2d_backward)

add_layer_norm = torch.ops.normkiln.add_layer_norm.default
layer_norm_2d = torch.ops.normkiln.layer_norm_2d.default
