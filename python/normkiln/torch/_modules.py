"""The norms that torch lacks. Where our kernels do not apply, they compute the same with torch's operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normkiln import _native
from normkiln.torch import _call, _ops
from normkiln.torch._call import fallbacks, formula
from normkiln.torch._call.autograd import Call, wants_gradient
from normkiln.torch._call.op import NORMS
from normkiln.torch._call.repeat import Memo, Step, remember, step_of
from normkiln.torch._internals import autocast_of, autocast_widens, is_in_torch_func
from normkiln.torch._switch.rms_norm import default_eps
from normkiln.torch._third_derivative import layer_norm, small_layer_norm

_MIXED = {name: _ops.private(f"add_{name}", f"add_{name}") for name in ("layer_norm", "rms_norm")}


def _is_widened(name: str, x: Tensor) -> bool:
    return autocast_of(x) is not None and x.itemsize == 2 and autocast_widens(name, x.device.type)


def _widened(*tensors: Any) -> list[Any]:
    return [None if t is None else t.float() for t in tensors]


def _add_layer_norm(norm: Any, shape: Any, x: Any, residual: Any, weight: Any, bias: Any, eps: float) -> Any:
    return (total := x + residual), norm(total, shape, weight, bias, eps)


def _add_rms_norm(shape: Any, x: Any, residual: Any, weight: Any, eps: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    if is_in_torch_func() and total.shape[-len(shape) :] == shape:
        return total, formula.forward(NORMS["rms_norm"], len(shape), total, weight, eps)
    return total, nn.functional.rms_norm(total, shape, weight, eps)


def _layer_norm_2d(norm: Any, is_channels_last: bool, x: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    y: Tensor = norm(x.permute(0, 2, 3, 1), (x.shape[1],), weight, bias, eps).permute(0, 3, 1, 2)
    return y if is_channels_last else y.contiguous()


def _on_pixels(function: Callable[..., Any], how: Any, x: Any, *rest: Any) -> Any:
    return function(how, x.permute(0, 2, 3, 1), *rest).permute(0, 3, 1, 2)


class _Norm(nn.Module):
    _COLUMNS: tuple[str, ...] = ("weight", "bias")
    _memo: Memo | None = None
    normalized_shape: tuple[int, ...]
    eps: Any

    def _run(self, *args: Any) -> Any:
        if not is_dynamo_compiling():
            try:
                if (result := _native.repeat(self._memo, self, args)) is not None:
                    return result
            except _native.Refused:
                pass
        return self._choose(*args, *[getattr(self, name) for name in self._COLUMNS])  # type: ignore[operator]

    def _remember(self, args: tuple[Any, ...], places: list[Any], eps: float, step: Callable[[Any], Step]) -> None:
        """`step` takes the places of the op's inputs."""
        own = self._parameters
        if is_dynamo_compiling() or not own.keys() >= {*self._COLUMNS}:
            return
        guards: list[Any] = [
            (None, name, value := vars(self).get(name), type(value)) for name in ("eps", "normalized_shape")
        ]  # noqa: F841
        guards += [(own, name, None, None) for name in self._COLUMNS if own[name] is None]
        holders = {name: own for name in self._COLUMNS if own[name] is not None}
        places = [*((None, i) for i in places), *((own, name) for name in self._COLUMNS), (eps, None)]
        vars(self)["_memo"] = remember(self, args, holders, guards, step(tuple(places)), None)


class _AddNorm(_Norm):
    _NAME = "layer_norm"

    def _choose(self, x: Any, residual: Any, *columns: Any) -> Any:
        """Gives the sum first."""
        name, shape, eps, order = self._NAME, self.normalized_shape, self.eps, [0, 1]
        stock = functools.partial(*((_add_layer_norm, layer_norm) if name == "layer_norm" else (_add_rms_norm,)), shape)
        are_tensors = isinstance(x, Tensor) and isinstance(residual, Tensor) and not x.is_nested
        if not are_tensors or (columns[0] is None and x.shape[-len(shape) :] != shape):  # no weight tells the kernel
            reason = fallbacks.TRACED if isinstance(x, torch.fx.Proxy) else fallbacks.MISFIT
            return fallbacks.instead(stock(x, residual, *columns, eps), reason)
        op = NORMS[f"add_{name}"]
        eps = default_eps(torch.promote_types(x.dtype, residual.dtype)) if eps is None else eps
        if x.dtype is not residual.dtype:  # such as an f32 stream beside a branch in 16 bits
            op, order = _MIXED[name] or op, [1, 0] if x.dtype is torch.float32 else order
        elif _is_widened(name, x):
            y = _call.attempt(NORMS[name], [*_widened(total := x + residual, *columns), eps], len(shape))
            return fallbacks.instead(stock(x, residual, *columns, eps), y) if isinstance(y, str) else (total, y)
        inputs = [(x, residual)[i] for i in order] + [*columns, eps]
        result = _call.attempt(op, inputs, len(shape), may_be_small=name == "layer_norm")
        if result is fallbacks.SMALL:
            self._remember(
                (x, residual), order, eps, lambda at: (_add_layer_norm, ((small_layer_norm, None), (shape, None), *at))
            )
        if isinstance(result, str):
            return fallbacks.instead(stock(x, residual, *columns, eps), result)
        self._remember(
            (x, residual), order, eps, lambda at: step_of(Call.of(op, len(shape)), wants_gradient(inputs), at)
        )
        return result


class AddLayerNorm(nn.LayerNorm, _AddNorm):
    """A LayerNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.LayerNorm."""

    __module__ = "normkiln.torch"  # the name that pickles keep

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        total, y = self._run(x, residual)
        return y, total


class AddRMSNorm(nn.RMSNorm, _AddNorm):
    """An RMSNorm of x + residual, in one pass over memory. It has the arguments and parameters of nn.RMSNorm."""

    __module__, _NAME, _COLUMNS = "normkiln.torch", "rms_norm", ("weight",)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Returns the normalised sum, and the sum."""
        total, y = self._run(x, residual)
        return y, total


class LayerNorm2d(nn.LayerNorm, _Norm):
    """A LayerNorm over the C of (N, C, H, W), as in ConvNeXt, with no transposed copy.

    It has the arguments and parameters of nn.LayerNorm, with C for normalized_shape. The result is channels_last if x
    is, and otherwise contiguous.
    """

    __module__ = "normkiln.torch"

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)  # type: ignore[no-any-return]

    def _choose(self, x: Any, *columns: Any) -> Any:
        if isinstance(x, torch.fx.Proxy):  # which has no shape or strides to branch on
            return fallbacks.instead(_layer_norm_2d(layer_norm, False, x, *columns, self.eps), fallbacks.TRACED)  # type: ignore[call-arg]
        if x.dim() != 4 or (x.shape[1],) != self.normalized_shape:
            raise RuntimeError(
                f"x has shape {tuple(x.shape)}; expected (N, C, H, W) with (C,) = {self.normalized_shape}"
            )
        own, *inputs = *(_widened(x, *columns) if _is_widened("layer_norm", x) else (x, *columns)), self.eps
        is_channels_last = x.stride(1) == 1 and not x.is_contiguous()
        op, order, stock = (
            NORMS["layer_norm_2d"],
            () if is_channels_last else (0, 3, 1, 2),
            functools.partial(_layer_norm_2d, layer_norm, is_channels_last),
        )
        y = _call.attempt(op, [own.permute(0, 2, 3, 1), *inputs], 1, order, may_be_small=True)

        def step(places: Any) -> Step:
            if y is fallbacks.SMALL:
                return _layer_norm_2d, ((small_layer_norm, None), (is_channels_last, None), *places)
            function, places = step_of(Call.of(op, 1, order), wants_gradient([x, *columns]), places)
            return _on_pixels, ((function, None), *places)

        if own is x and (y is fallbacks.SMALL or not isinstance(y, str)):
            self._remember((x,), [0], self.eps, step)
        return fallbacks.instead(stock(own, *inputs), y) if isinstance(y, str) else y.permute(0, 3, 1, 2)
