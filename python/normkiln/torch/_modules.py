"""The norms that torch lacks. Where our kernels do not apply, they compute the same with torch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normkiln.torch import _call, _ops, _third_derivative
from normkiln.torch._call import fallbacks, formula
from normkiln.torch._call.op import NORMS
from normkiln.torch._internals import autocast_of, autocast_widens, is_in_torch_func
from normkiln.torch._switch.rms_norm import default_eps

_MIXED = {name: _ops.private(f"add_{name}", f"add_{name}") for name in ("layer_norm", "rms_norm")}


def _parameter(norm: nn.Module, name: str) -> Any:
    """As getattr(), in a tenth of its time."""
    parameters = norm._parameters
    return parameters[name] if name in parameters else getattr(norm, name)


def _has_few_rows(x: Tensor, width: int) -> bool:
    return 0 < x.numel() < 8 * width and width < 8192


def _is_widened(name: str, x: Tensor) -> bool:
    return autocast_of(x) is not None and x.itemsize == 2 and autocast_widens(name, x.device.type)


def _add_norm(
    norm: Any, name: str, x: Any, residual: Any, columns: tuple[Any, ...], stock: Callable[[Any], Any]
) -> Any:
    def otherwise() -> tuple[Tensor, Tensor]:
        total = x + residual
        if is_in_torch_func() and total.shape[-len(shape) :] == shape:
            return total, formula.forward(NORMS[name], len(shape), total, *columns, eps)
        return total, stock(total)

    op, shape, eps = NORMS[f"add_{name}"], norm.normalized_shape, norm.eps
    are_tensors = isinstance(x, Tensor) and isinstance(residual, Tensor) and not x.is_nested
    if not are_tensors or (columns[0] is None and x.shape[-len(shape) :] != shape):  # no weight tells the kernel
        fallbacks.note(fallbacks.TRACED if isinstance(x, torch.fx.Proxy) else fallbacks.MISFIT)
        return otherwise()[::-1]
    eps = default_eps(torch.promote_types(x.dtype, residual.dtype)) if eps is None else eps
    inputs = x, residual, *columns, eps
    if x.dtype is not residual.dtype:  # such as an f32 stream beside a branch in 16 bits
        op, inputs = _MIXED[name] or op, (residual, x, *columns, eps) if x.dtype is torch.float32 else inputs
    elif _is_widened(name, x):
        total = x + residual
        inputs = *[None if t is None else t.float() for t in (total, *columns)], eps
        return _call.run(NORMS[name], inputs, len(shape), lambda: stock(total)), total
    is_small = (lambda: _has_few_rows(x, shape[-1])) if name == "layer_norm" else None
    total, y = _call.run(op, inputs, len(shape), otherwise, (), is_small)
    return y, total


class AddLayerNorm(nn.LayerNorm):
    """A LayerNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.LayerNorm."""

    __module__ = "normkiln.torch"  # the name that pickles keep

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        columns = _parameter(self, "weight"), _parameter(self, "bias")

        def stock(total: Tensor) -> Tensor:
            return _third_derivative.layer_norm(total, self.normalized_shape, *columns, self.eps)

        return _add_norm(self, "layer_norm", x, residual, columns, stock)  # type: ignore[no-any-return]


class AddRMSNorm(nn.RMSNorm):
    """An RMSNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.RMSNorm."""

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        return _add_norm(self, "rms_norm", x, residual, (_parameter(self, "weight"),), super().forward)  # type: ignore[no-any-return]


class LayerNorm2d(nn.LayerNorm):
    """A LayerNorm over the C of (N, C, H, W), as in ConvNeXt, with no transposed copy.

    It has the arguments and parameters of nn.LayerNorm, with C for normalized_shape. The result is channels_last if x
    is, and otherwise contiguous.
    """

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, torch.fx.Proxy):  # which has no shape or strides to branch on
            fallbacks.note(fallbacks.TRACED)
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()
        shape, columns = self.normalized_shape, [_parameter(self, "weight"), _parameter(self, "bias")]
        if x.dim() != 4 or (x.shape[1],) != shape:
            raise RuntimeError(f"x has shape {tuple(x.shape)}; expected (N, C, H, W) with (C,) = {shape}")
        if _is_widened("layer_norm", x):
            x, columns = x.float(), [None if t is None else t.float() for t in columns]
        is_channels_last, pixels = x.stride(1) == 1 and not x.is_contiguous(), x.permute(0, 2, 3, 1)

        def otherwise() -> Tensor:
            y = _third_derivative.layer_norm(pixels, shape, columns[0], columns[1], self.eps)
            return y if is_channels_last else y.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)

        order, is_small = ((), _call.is_small_layer_norm) if is_channels_last else ((0, 3, 1, 2), _has_few_rows)
        inputs = pixels, *columns, self.eps
        y: Tensor = _call.run(NORMS["layer_norm_2d"], inputs, 1, otherwise, order, lambda: is_small(x, shape[0]))
        return y.permute(0, 3, 1, 2)
