"""The norms that torch lacks. Where our kernels do not apply, they compute the same with torch's operators."""

from typing import Any

import torch
from torch import Tensor, nn

from normkiln.torch import _operators, _switch, _third_derivative
from normkiln.torch._checkpoints import may_run
from normkiln.torch._direct import (
    LAYER_NORM,
    Kernel,
    Norm,
    Refused,
    Views,
    is_plain,
    is_too_small_to_train,
    wants_gradient,
)
from normkiln.torch._library import DEFAULT_EPS, PLAIN, is_transformed

_ADD_LAYER_NORM = Kernel("layer_norm", form="add_layer_norm")
_ADD_RMS_NORM = Kernel("rms_norm", form="add_rms_norm")
_LAYER_NORM_2D = Kernel("layer_norm", form="layer_norm_2d")
_PIXELS = Views(lambda x: x.permute(0, 2, 3, 1), lambda column: column)
_CHANNELS_LAST = (0, 2, 3, 1)


def _parameter(norm: nn.Module, name: str) -> Any:
    """As getattr(), in a tenth of its time."""
    parameters = norm._parameters
    return parameters[name] if name in parameters else getattr(norm, name)


def _suits(x: Tensor, weight: Any, bias: Any) -> bool:
    # Autocast on CUDA moves norms to f32.
    return (
        type(x) in PLAIN
        and (x.is_cpu or (x.is_cuda and "CUDA" in _switch.enabled_keys and not torch.is_autocast_enabled("cuda")))
        and x.dtype in DEFAULT_EPS
        and not x.is_nested
        and (weight is None or type(weight) in PLAIN)
        and (bias is None or type(bias) in PLAIN)
    )


def _suits_sum(x: Tensor, residual: Tensor, shape: tuple[int, ...], weight: Any, bias: Any) -> bool:
    return (
        _suits(x, weight, bias)
        and type(residual) in PLAIN
        and x.dtype is residual.dtype
        and (residual.is_cpu if x.is_cpu else x.device == residual.device)
        and (sizes := x.shape) == residual.shape
        and sizes[-len(shape) :] == shape
    )


def _has_few_rows(x: Tensor, width: int) -> bool:
    return not x.is_nested and 0 < x.numel() < 8 * width and width < 8192


def _layer_norm(x: Tensor, shape: tuple[int, ...], weight: Any, bias: Any, eps: float) -> Tensor:
    if torch._C._are_functorch_transforms_active() and x.shape[-len(shape) :] == shape:
        return LAYER_NORM.formula(len(shape), eps, x, None, weight, bias).contiguous()
    if torch.compiler.is_compiling():
        return torch.layer_norm(x, shape, weight, bias, eps)
    return _third_derivative.layer_norm(x, shape, weight, bias, eps)


class AddLayerNorm(nn.LayerNorm):
    """A LayerNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.LayerNorm."""

    __module__ = "normkiln.torch"  # the name that pickles keep

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        shape, weight, bias = self.normalized_shape, _parameter(self, "weight"), _parameter(self, "bias")
        if torch.compiler.is_compiling():
            if _suits_sum(x, residual, shape, weight, bias) and not is_transformed():
                y, _, _, total = _operators.add_layer_norm(x, shape, weight, bias, self.eps, residual)
                return y, total
        elif type(x) in PLAIN and type(residual) in PLAIN:
            trains = wants_gradient(x, residual, weight, bias)
            if trains and _has_few_rows(x, shape[-1]) and not torch._C._are_functorch_transforms_active():
                total = x + residual
                return _third_derivative.layer_norm(total, shape, weight, bias, self.eps), total
            # The kernel checks shapes and dtypes faster, so they are looked at only if it refuses.
            if may_run() and is_plain(x) and is_plain(residual) and _suits(x, weight, bias):
                try:
                    if weight is not None or x.shape[-len(shape) :] == shape:
                        return Norm(_ADD_LAYER_NORM, len(shape), self.eps).run(x, residual, weight, bias, trains)  # type: ignore[no-any-return]
                except Refused:
                    if _suits_sum(x, residual, shape, weight, bias):
                        raise
        total = x + residual
        return _layer_norm(total, shape, weight, bias, self.eps), total


class AddRMSNorm(nn.RMSNorm):
    """An RMSNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.RMSNorm."""

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        shape, weight, eps = self.normalized_shape, _parameter(self, "weight"), self.eps
        if (
            not torch.compiler.is_compiling()
            and may_run()
            and _suits_sum(x, residual, shape, weight, None)
            and is_plain(x)
            and is_plain(residual)
            and (weight is None or weight.dtype is x.dtype or (weight.dtype is torch.float32 and x.itemsize == 2))
        ):
            norm = Norm(_ADD_RMS_NORM, len(shape), DEFAULT_EPS[x.dtype] if eps is None else eps)
            return norm.run(x, residual, weight, None, wants_gradient(x, residual, weight, None))  # type: ignore[no-any-return]
        total = x + residual
        return super().forward(total), total


class LayerNorm2d(nn.LayerNorm):
    """A LayerNorm over the C of (N, C, H, W), as in ConvNeXt, with no transposed copy.

    It has the arguments and parameters of nn.LayerNorm, with C for normalized_shape. The result is channels_last if x
    is, and otherwise contiguous.
    """

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, torch.fx.Proxy):  # which has no shape or strides to branch on
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()
        shape, weight, bias = self.normalized_shape, _parameter(self, "weight"), _parameter(self, "bias")
        if x.dim() != 4 or (x.shape[1],) != shape:
            raise RuntimeError(f"x has shape {tuple(x.shape)}; expected (N, C, H, W) with (C,) = {shape}")
        is_channels_last = x.stride(1) == 1 and not x.is_contiguous()
        if torch.compiler.is_compiling():
            if not is_channels_last and _suits(x, weight, bias) and not is_transformed():
                y: Tensor = _operators.layer_norm_2d(x.permute(0, 2, 3, 1), shape, weight, bias, self.eps)[0]
                return y.permute(0, 3, 1, 2)
        elif may_run() and _suits(x, weight, bias) and is_plain(x):
            trains = wants_gradient(x, None, weight, bias)
            if not (trains and (is_too_small_to_train if is_channels_last else _has_few_rows)(x, shape[0])):
                norm = Norm(_LAYER_NORM_2D, 1, self.eps, _CHANNELS_LAST if is_channels_last else None, _PIXELS)
                return norm.run(x, None, weight, bias, trains)  # type: ignore[no-any-return]
        y = _layer_norm(x.permute(0, 2, 3, 1), shape, weight, bias, self.eps).permute(0, 3, 1, 2)
        return y if is_channels_last else y.contiguous()
