"""What enable() puts in the place of aten::rms_norm on the CPU.

Stock torch composes it of small operators there. A kernel for its fused operator would change what autograd saves, what
tracers record and which derivatives exist. So this stands above autograd, takes only plain eager calls, and hands all
others to the composition.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln.torch._call import checkpoints, fallbacks, switch, why_not
from normkiln.torch._call.autograd import Backward, Call, Order, is_plain, wants_gradient
from normkiln.torch._call.op import CODES, NORMS
from normkiln.torch._layouts import Layout, apart, layout_of, order_of

_COMPOSED = torch.library.get_kernel("aten::rms_norm", "AutogradCPU")
_NO_KEYS = torch.DispatchKeySet(torch.DispatchKey.Undefined)
_OFF = "disable() is in force"


def _composed(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    return _COMPOSED.call_boxed(_NO_KEYS, x, shape, weight, eps)


@functools.lru_cache(1024)
def _orders(sizes: tuple[int, ...], rank: int, dtypes: tuple[Any, Any], layouts: tuple[Layout | None, ...]) -> Any:
    """Those of stock torch's y, dx and dweight, for the layouts of x, weight and dy. None if y is not of x's dtype."""

    def small(sizes: tuple[int, ...], dtype: torch.dtype, layout: Layout | None) -> Tensor:
        ones = torch.ones(sizes, dtype=dtype)
        return ones if layout is None else layout.like(ones)

    def find() -> list[Order] | None:
        x = small(sizes, dtypes[0], layouts[0]).requires_grad_()
        weights = [] if dtypes[1] is None else [small(sizes[-rank:], dtypes[1], layouts[1]).requires_grad_()]
        y = _composed(x, sizes[-rank:], weights[0] if weights else None, 1.0)
        if y.dtype != x.dtype:
            return None
        gradients = torch.autograd.grad(y, [x, *weights], small(sizes, y.dtype, layouts[2]))
        return [order_of(tensor) for tensor in (y, *gradients)]

    return apart(find) if len(sizes) <= 12 else None


def _orders_for(x: Tensor, rank: int, weight: Any, dy: Layout | None) -> Any:
    sizes = tuple([1 if size == 1 else 2 for size in x.shape])
    if weight is None:
        return _orders(sizes, rank, (x.dtype, None), (layout_of(x), None, dy))
    return _orders(sizes, rank, (x.dtype, weight.dtype), (layout_of(x), layout_of(weight), dy))


class _LikeStock(Call):
    """The layout of stock torch's dx depends on that of dy."""

    def backward(self, plan: Backward, values: Sequence[Any], arriving: Sequence[Any]) -> Any:
        orders = is_plain(arriving[0]) and _orders_for(values[0], self.rank, values[1], layout_of(arriving[0]))
        if orders and orders[1] != self.order:
            plan = Call.of(self.op, self.rank, orders[1]).plan(plan.dtype, plan.needs)
        return super().backward(plan, values, arriving)


def default_eps(dtype: torch.dtype) -> float:
    return 2.0**-52 if dtype == torch.float64 else 2.0**-23


def _run(x: Any, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    """None if no kernel ran."""
    if not (switch["CPU"] or checkpoints.is_active()):
        return None
    rank, reason = len(shape), why_not((x, weight), None if switch["CPU"] else _OFF)
    if reason == fallbacks.UNUSUAL and (y := _run_on_parts(x, shape, weight, eps)) is not None:
        return y
    if reason is None and x.is_cpu and x.dtype in CODES and x.numel() and rank and list(x.shape[-rank:]) == shape:
        fits = weight is None or (weight.dtype in (x.dtype, torch.float32) and list(weight.shape) == shape)
        if orders := fits and _orders_for(x, rank, weight, None):
            trains = wants_gradient((x, weight))
            own = x.clone() if trains and x.itemsize == 2 else x  # stock saves a copy in f32, so x may be overwritten
            inputs = own, weight, default_eps(x.dtype) if eps is None else eps
            try:
                return _LikeStock.of(NORMS["rms_norm"], rank, orders[0])(inputs, trains)
            except _native.Refused as refusal:
                return fallbacks.note_refusal(*refusal.args)
    return None if reason == _OFF else fallbacks.note(reason or fallbacks.MISFIT)


def _run_on_parts(x: Any, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    """For the values of a jagged tensor and for the shard of a DTensor, if they hold whole rows."""
    first = x.dim() - len(shape)
    if x.layout is torch.jagged and first > x._ragged_idx and (weight is None or is_plain(weight)):
        values = _run(x.values(), shape, weight, eps)
        lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen, "jagged_dim": x._ragged_idx}
        if values is not None:
            return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), **lengths)
    shards = sys.modules.get("torch.distributed.tensor")
    if shards is None or type(x) is not shards.DTensor or not x.is_contiguous():
        return None
    if not all(place.is_replicate() or (place.is_shard() and place.dim < first) for place in x.placements):
        return None
    if weight is not None:
        if type(weight) is not shards.DTensor or weight.device_mesh != x.device_mesh:
            return None
        if not all(place.is_replicate() for place in weight.placements):
            return None
        weight = weight.to_local(grad_placements=[shards.Partial() if p.is_shard() else p for p in x.placements])
    # Every rank has to make the same graph, also one whose shard is empty.
    y = _run(local := x.to_local(), shape, weight, eps)
    y = _composed(local, shape, weight, eps) if y is None else y
    return shards.DTensor.from_local(y.contiguous(), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def above_autograd(x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    y = _run(x, shape, weight, eps)
    return _composed(x, shape, weight, eps) if y is None else y


def without_autograd(keys: Any, x: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    """For inference mode. It stands just before the CPU's key, since export keeps an operator whole that has one."""
    y = _run(x, shape, weight, eps)
    below = keys.remove(torch.DispatchKey.BackendSelect)
    return torch.ops.aten.rms_norm.default.redispatch(below, x, shape, weight, eps) if y is None else y


def jagged_without_autograd(kind: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    y = _run(*args)
    return kind.__torch_dispatch__(operator, types, args, kwargs) if y is None else y
