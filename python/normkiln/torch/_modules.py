"""The norms that torch lacks. Where our kernels do not apply, they compute the same with torch's operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normkiln import _native
from normkiln.torch import _ops
from normkiln.torch._call import attempt, fallbacks, formula, least_to_train
from normkiln.torch._call.autograd import Call, wants_gradient
from normkiln.torch._call.op import NORMS
from normkiln.torch._call.repeat import Place, Step, fixed, remember, step, step_of
from normkiln.torch._internals import autocast_of, autocast_widens, is_in_torch_func
from normkiln.torch._switch.rms_norm import default_eps
from normkiln.torch._third_derivative import layer_norm, small_layer_norm

_MIXED = {name: _ops.private(f"add_{name}", f"add_{name}") for name in ("layer_norm", "rms_norm")}
_COLUMNS = {"layer_norm": ("weight", "bias"), "rms_norm": ("weight",)}


def _again(norm: nn.Module, *args: Any) -> Any:
    """None unless the call is like the one before."""
    try:
        return None if is_dynamo_compiling() else _native.repeat(norm.__dict__.get("_memo"), norm, args)
    except _native.Refused:
        return None


def _places(norm: nn.Module, name: str, order: Sequence[int], eps: float) -> list[Place]:
    """Of an op's inputs."""
    return [*((None, i) for i in order), *((norm._parameters, column) for column in _COLUMNS[name]), fixed(eps)]


def _remember(norm: nn.Module, name: str, args: tuple[Any, ...], known: slice, limit: int, last: Step) -> None:
    own, columns = vars(norm), norm._parameters
    if all(key in columns and key not in own for key in _COLUMNS[name]):  # they may be computed
        guards: list[Any] = [(None, key, own[key], type(own[key])) for key in ("eps", "normalized_shape")]
        guards += [(None, "_parameters", columns, None), *((None, key, ..., None) for key in _COLUMNS[name])]
        guards += [(columns, key, None, None) for key in _COLUMNS[name] if columns[key] is None]
        holders = {key: columns for key in _COLUMNS[name] if columns[key] is not None}
        own["_memo"] = remember(norm, args, holders, guards, known, limit, last)


def _is_widened(name: str, x: Tensor) -> bool:
    return autocast_of(x) is not None and x.itemsize == 2 and autocast_widens(name, x.device.type)


def _go_together(a: torch.dtype, b: torch.dtype) -> bool:
    return a is b or (torch.float32 in (a, b) and (torch.bfloat16 in (a, b) or torch.float16 in (a, b)))


def _in_f32(*tensors: Any) -> list[Any]:
    return [None if t is None else t.float() for t in tensors]


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: Any) -> Any:
    if is_in_torch_func() and x.shape[-len(shape) :] == shape:
        return formula.forward(NORMS["rms_norm"], len(shape), x, weight, eps)
    return nn.functional.rms_norm(x, list(shape), weight, eps)


def _add_in_torch(function: Callable[..., Tensor], shape: Any, x: Any, residual: Any, *rest: Any) -> Any:
    return (total := x + residual), function(total, shape, *rest)


def _add_norm(norm: Any, name: str, x: Any, residual: Any) -> Any:
    """Gives the sum first."""
    shape, eps, columns = norm.normalized_shape, norm.eps, [getattr(norm, key) for key in _COLUMNS[name]]
    stock: Any = layer_norm if name == "layer_norm" else _rms_norm
    op, order, rank = NORMS[f"add_{name}"], [0, 1], len(shape)
    are_tensors = isinstance(x, Tensor) and isinstance(residual, Tensor) and not x.is_nested
    # Without a weight, the kernel cannot check the shape.
    if (
        not are_tensors
        or (columns[0] is None and x.shape[-rank:] != shape)
        or not _go_together(x.dtype, residual.dtype)
    ):
        reason = fallbacks.TRACED if isinstance(x, torch.fx.Proxy) else fallbacks.MISFIT
        return fallbacks.instead(_add_in_torch(stock, shape, x, residual, *columns, eps), reason)
    eps = default_eps(torch.promote_types(x.dtype, residual.dtype)) if eps is None else eps
    if x.dtype is not residual.dtype:  # such as an f32 stream beside a branch in 16 bits
        op, order = _MIXED[name] or op, [1, 0] if x.dtype is torch.float32 else order
    elif _is_widened(name, x):
        y = attempt(NORMS[name], [*_in_f32(total := x + residual, *columns), eps], rank)
        return total, fallbacks.instead(stock(total, shape, *columns, eps), y) if isinstance(y, str) else y
    inputs = [(x, residual)[i] for i in order] + [*columns, eps]
    result = attempt(op, inputs, rank, may_be_small=name == "layer_norm")
    if not is_dynamo_compiling() and (result is fallbacks.SMALL or not isinstance(result, str)):
        trains, places = wants_gradient(inputs), _places(norm, name, order, eps)
        last = step_of(Call.of(op, rank), trains, places)
        if result is fallbacks.SMALL:
            last = step(_add_in_torch, fixed(small_layer_norm), fixed(shape), *places)
        limit = least_to_train(inputs[0], rank) if trains and name == "layer_norm" else 0
        _remember(norm, name, (x, residual), slice(-rank, None), limit, last)
    if isinstance(result, str):
        return fallbacks.instead(_add_in_torch(stock, shape, x, residual, *columns, eps), result)
    return result


def _2d_in_torch(function: Callable[..., Tensor], is_channels_last: bool, x: Any, *rest: Any) -> Tensor:
    y = function(x.permute(0, 2, 3, 1), (x.shape[1],), *rest).permute(0, 3, 1, 2)
    return y if is_channels_last else y.contiguous()


def _on_pixels(function: Callable[..., Tensor], how: Any, x: Any, *rest: Any) -> Tensor:
    return function(how, x.permute(0, 2, 3, 1), *rest).permute(0, 3, 1, 2)


def _layer_norm_2d(norm: Any, x: Any) -> Any:
    inputs, op = [x, norm.weight, norm.bias], NORMS["layer_norm_2d"]
    if isinstance(x, torch.fx.Proxy):  # which has no shape or strides to branch on
        return fallbacks.instead(_2d_in_torch(layer_norm, False, *inputs, norm.eps), fallbacks.TRACED)
    if x.dim() != 4 or (x.shape[1],) != norm.normalized_shape:
        raise RuntimeError(f"x has shape {tuple(x.shape)}; expected (N, C, H, W) with (C,) = {norm.normalized_shape}")
    inputs = _in_f32(*inputs) if _is_widened("layer_norm", x) else inputs
    is_channels_last, pixels = x.stride(1) == 1 and not x.is_contiguous(), inputs[0].permute(0, 2, 3, 1)
    order = () if is_channels_last else (0, 3, 1, 2)
    y = attempt(op, [pixels, *inputs[1:], norm.eps], 1, order, may_be_small=True)
    if not is_dynamo_compiling() and inputs[0] is x and (y is fallbacks.SMALL or not isinstance(y, str)):
        trains, places = wants_gradient(inputs), _places(norm, "layer_norm", [0], norm.eps)
        function, given = step_of(Call.of(op, 1, order), trains, places)
        last = step(_on_pixels, fixed(function), *given)
        if y is fallbacks.SMALL:
            last = step(_2d_in_torch, fixed(small_layer_norm), fixed(is_channels_last), *places)
        _remember(norm, "layer_norm", (x,), slice(1, 2), least_to_train(pixels, 1) if trains else 0, last)
    if isinstance(y, str):
        return fallbacks.instead(_2d_in_torch(layer_norm, is_channels_last, *inputs, norm.eps), y)
    return y.permute(0, 3, 1, 2)


class AddLayerNorm(nn.LayerNorm):
    """A LayerNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.LayerNorm."""

    __module__ = "normkiln.torch"  # the name that pickles keep

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        total, y = _again(self, x, residual) or _add_norm(self, "layer_norm", x, residual)
        return y, total


class AddRMSNorm(nn.RMSNorm):
    """An RMSNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.RMSNorm."""

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        total, y = _again(self, x, residual) or _add_norm(self, "rms_norm", x, residual)
        return y, total


class LayerNorm2d(nn.LayerNorm):
    """A LayerNorm over the C of (N, C, H, W), as in ConvNeXt, with no transposed copy.

    It has the arguments and parameters of nn.LayerNorm, with C for normalized_shape. The result is channels_last if x
    is, and otherwise contiguous.
    """

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _again(self, x)
        return _layer_norm_2d(self, x) if y is None else y
