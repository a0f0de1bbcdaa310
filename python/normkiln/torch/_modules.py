"""The LayerNorms that torch lacks. Where our kernels do not apply, they compute the same with torch's operators."""

import torch
from torch import Tensor, nn

from normkiln.torch import _operators, _switch
from normkiln.torch._library import PLAIN, is_transformed

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _covers(norm: nn.LayerNorm, x: Tensor) -> bool:
    # Autocast on CUDA moves LayerNorm to f32.
    return (
        type(x) in PLAIN
        and (x.is_cpu or (x.is_cuda and "CUDA" in _switch.enabled_keys and not torch.is_autocast_enabled("cuda")))
        and x.dtype in _DTYPES
        and not x.is_nested
        and x.shape[-len(norm.normalized_shape) :] == norm.normalized_shape
        and not is_transformed()
    )


class AddLayerNorm(nn.LayerNorm):
    """A LayerNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.LayerNorm."""

    __module__ = "normkiln.torch"  # the name that pickles keep

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        if (
            _covers(self, x)
            and type(residual) in PLAIN
            and (x.shape, x.dtype, x.device) == (residual.shape, residual.dtype, residual.device)
        ):
            y, _, _, total = _operators.add_layer_norm(
                x, self.normalized_shape, self.weight, self.bias, self.eps, residual
            )
            return y, total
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
        if x.dim() != 4 or x.shape[1:2] != self.normalized_shape:
            raise RuntimeError(
                f"x has shape {tuple(x.shape)}; expected (N, C, H, W) with (C,) = {self.normalized_shape}"
            )
        pixels = x.permute(0, 2, 3, 1)
        if pixels.stride(3) == 1 and not x.is_contiguous():
            return super().forward(pixels).permute(0, 3, 1, 2)
        if not _covers(self, pixels):
            return super().forward(pixels).permute(0, 3, 1, 2).contiguous()
        y: Tensor = _operators.layer_norm_2d(pixels, self.normalized_shape, self.weight, self.bias, self.eps)[0]
        return y.permute(0, 3, 1, 2)
