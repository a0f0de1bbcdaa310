"""Evaluates the compiler's graph of either pass in torch's operators, for the calls that no kernel takes.

It keeps the kernels' promises on range, in derivatives of every order. x may be a proxy of torch.fx, so a forward never
branches on it.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normkiln._entry import Operand
from normkiln.torch._call.no_backward import without_backward
from normkiln.torch._call.op import DTYPES, Op


def _pow2_ceil(value: Tensor) -> Tensor:
    v = value.detach()
    fraction = torch.frexp(v)[0]  # from 0.5 up to 1
    return torch.where(v < 0, math.nan, torch.where((fraction > 0.5) & (fraction < 1), v / fraction, v))


_COMPARISONS = {"if_less": operator.lt, "if_at_most": operator.le, "if_equal": operator.eq}
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("abs", "sqrt", "exp", "tanh", "sigmoid", "relu", "log")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "min": torch.minimum,
    "max": torch.maximum,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "clamp": lambda v, low, high: torch.where((low < v) & (v < high), v, v.detach().maximum(low).minimum(high)),
    "pow2_ceil": _pow2_ceil,
    "silu_slope": lambda a: a.sigmoid() * (1 + a * (-a).sigmoid()),
    "gelu_slope": lambda a: torch.ops.aten.gelu_backward(torch.ones_like(a), a),
    "gelu_tanh_slope": lambda a: torch.ops.aten.gelu_backward(torch.ones_like(a), a, approximate="tanh"),
}


def _rounded(value: Tensor, dtype: torch.dtype, copy: bool = False) -> Tensor:
    if dtype is torch.int8:
        value = value.detach().nan_to_num(0).round().clamp(-128, 127)
    if dtype is torch.float8_e8m0fnu:
        value = _pow2_ceil(value).clamp(min=2.0**-127)
    return (value.clamp(-448, 448) if dtype is torch.float8_e4m3fn else value).to(dtype, copy=copy)


class _Evaluation:
    """`known` has the operands by name. x gives only the shape, dtype and device."""

    def __init__(self, op: Op, x: Tensor, rank: int, known: Mapping[str, Any]) -> None:
        self.op, self.x, self.rank, self.known = op, x, rank, known
        self.dims, self.wide = tuple(range(-rank, 0)), torch.promote_types(x.dtype, torch.float32)
        self.values: dict[int, Any] = {}
        self.rstds: dict[int, tuple[bool, Tensor]] = {}  # of each norm, and whether it centres

    def run(self, nodes: Sequence[Any], roots: Sequence[int]) -> None:
        """The path of an absent gradient is not computed at all."""
        given: dict[int, bool] = {}
        for i, (fn, args, name) in enumerate(nodes):
            if fn == "given" or (fn == "min" and args[0] in given):
                given[i] = self.known.get(name) is not None if fn == "given" else given[args[0]] or given[args[1]]
        needed = set(roots)
        for i in reversed(range(len(nodes))):
            fn, args, _ = nodes[i]
            if i in needed:
                needed.update(args if fn != "if_given" else args[1:] if given[args[0]] else [])

        def evaluate(counts: Mapping[int, Tensor]) -> None:
            for i in sorted(needed):
                fn, args, value = nodes[i]
                if fn == "if_given":
                    self.values[i] = self.values[args[1]] if given[args[0]] else self.number(0)
                    continue
                own = [self.values[a] for a in args]
                own = [torch.where(counts[i], v, v.detach()) for v in own] if i in counts else own
                self.values[i] = self.apply(i, fn, args, own, value)

        evaluate({})
        if torch.is_grad_enabled() and any([fn in _COMPARISONS for fn, _, _ in self.op.graph["forward"]["nodes"]]):
            evaluate(self.where_nodes_count(nodes, sorted(needed), roots))

    def where_nodes_count(self, nodes: Sequence[Any], needed: Sequence[int], roots: Sequence[int]) -> dict[int, Tensor]:
        """Elsewhere a node is in no branch that is taken, and autograd would multiply its derivative by zero."""
        uses, counts = {root: self.number(1) for root in roots}, {}
        for i in reversed([i for i in needed if nodes[i][1]]):
            fn, args, _ = nodes[i]
            if i not in uses:
                continue
            own = self.spread(uses[i])
            if fn.startswith("rotate_"):
                own = self.of_neighbours(fn, own).abs()
            elif fn.startswith("group_"):
                own = self.of_neighbours("group_sum", own)
            elif fn.startswith("row_") or "norm" in fn:
                own = own.sum(self.dims, keepdim=True)
            else:
                own = own.sum_to_size(self.values[i].shape)
            counts[i] = own > 0
            sent = [(a, counts[i]) for a in args]
            if fn in _COMPARISONS:
                holds = _COMPARISONS[fn](self.values[args[0]], self.values[args[1]])
                sent = [(args[2], (self.spread(uses[i]) > 0) & holds), (args[3], (self.spread(uses[i]) > 0) & ~holds)]
            for a, mask in sent:
                uses[a] = uses.get(a, 0) + mask.to(self.wide)
        return counts

    def number(self, value: float) -> Tensor:
        return self.x.new_full((), value, dtype=self.wide)

    def read(self, operand: Operand, value: Any) -> Tensor:
        if operand.kind == "scalar" or value is None:
            return self.number(operand.default if value is None else value)
        wide: Tensor = value.to(self.wide)
        if operand.kind == "group":  # it stands at each of its columns
            return wide.repeat_interleave(self.op.width_multiple, -1).reshape_as(self.x)
        if operand.kind != "row":
            return wide
        if isinstance(wide, Tensor) and isinstance(self.x, Tensor) and wide.dim() == 1 and wide.shape[0] != 1:
            wide = wide.reshape(self.x.shape[: -self.rank])
        return wide.reshape(wide.shape + (1,) * (self.x.dim() - wide.dim()))

    def spread(self, value: Tensor, kind: str = "element") -> Tensor:
        if kind == "group":
            return value.expand_as(self.x).flatten(-self.rank)[..., :: self.op.width_multiple]
        return value.expand_as(
            self.x.new_empty(self.x.shape[: -self.rank] + (1,) * self.rank) if kind == "row" else self.x
        )

    def mean(self, v: Tensor) -> Tensor:
        return v.mean(self.dims, keepdim=True)

    def of_neighbours(self, fn: str, v: Tensor) -> Tensor:
        row = v.flatten(-self.rank)
        if fn.startswith("group_"):
            groups: Tensor = row.unflatten(-1, (row.shape[-1] // self.op.width_multiple, self.op.width_multiple))
            return (groups.sum if fn == "group_sum" else groups.amax)(-1, True).expand_as(groups).reshape_as(v)
        half = row.shape[-1] // 2
        shape, along = ((2, half), -2) if fn == "rotate_half" else ((half, 2), -1)
        both = row.unflatten(-1, shape)
        return torch.stack([-both.select(along, 1), both.select(along, 0)], along).reshape_as(v)

    def apply(self, node: int, fn: str, nodes: Sequence[int], args: Sequence[Tensor], value: Any) -> Any:
        if fn in _COMPARISONS:
            return torch.where(_COMPARISONS[fn](args[0], args[1]), args[2], args[3])
        if fn in _POINTWISE:
            return _POINTWISE[fn](*args)
        if fn in ("input", "number"):
            return self.number(value) if fn == "number" else self.read(self.op.operands[value], self.known.get(value))
        if fn == "stored":  # a cast would round the gradient too
            v, dtype = args[0], DTYPES[int(value)] if value else self.x.dtype
            rounded = _rounded(v.detach(), dtype).to(self.wide)
            if value and dtype.itemsize == 1:  # which saturates
                zero = v - v.detach()  # where it is NaN, so is the gradient, which nan_to_num alone would make 0
                return rounded + (zero * (zero.detach() + 1)).nan_to_num(0)
            return v - (v.detach() - rounded).nan_to_num(0, math.inf, -math.inf)  # exact, or NaN if v is not finite
        v = self.spread(args[0])
        if fn.startswith(("rotate_", "group_")):
            return self.of_neighbours(fn, v)
        if fn == "norm_gradient":
            g = self.spread(args[1])
            centres, rstd = self.rstds[nodes[0]]
            return (g - v * self.mean(g * v) - (self.mean(g) if centres else 0)) * rstd
        if fn.startswith("row_"):
            return getattr(v, "amax" if fn == "row_max" else fn.removeprefix("row_"))(self.dims, keepdim=True)
        if fn == "layer_norm":  # the mean is rounded, so what is left after subtracting it is taken off too
            v = v - self.mean(v)
            v = v - self.mean(v)
        # The result does not depend on this size. Without it the squares of a large row overflow, and long before that
        # the cube in the derivative of rsqrt underflows. Either gives zeros.
        size = self.mean(v.detach().abs()).nan_to_num() + abs(args[1]) ** 0.5
        v = v / size
        rstd = (self.mean(v * v) + args[1] / size / size).rsqrt()
        self.rstds[node] = fn == "layer_norm", rstd / size
        return v * rstd


def forward(op: Op, rank: int, *inputs: Any) -> Any:
    """Gives the one output, or a tuple."""
    graph, x = op.graph["forward"], inputs[0]
    pass_ = _Evaluation(op, x, rank, {o.name: value for o, value in zip(op.inputs, inputs, strict=True)})
    roots = [graph["results"][o.name][0] for o in op.outputs]
    pass_.run(graph["nodes"], roots)
    outputs = []
    for place, (o, node) in enumerate(zip(op.outputs, roots, strict=True)):
        value = pass_.values[node]
        if op.lacks_backward and DTYPES.get(o.fixed_dtype) != torch.int8:
            value = without_backward(value, op.lacks_backward)
        value, is_shared = pass_.spread(value, o.kind), graph["nodes"][node][0] == "input" or node in roots[:place]
        dtype = DTYPES.get(o.fixed_dtype, x.dtype if o.kind == "element" else pass_.wide)
        own = _rounded(value, dtype, is_shared or o.kind != "element")
        outputs.append(own.contiguous())
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def backward(op: Op, rank: int, x: Tensor, known: Mapping[str, Any], wanted: Sequence[Operand]) -> list[Tensor]:
    """It has only what the kernel would have read, and something of the shape of each wanted column, group and row.

    An output stands for its node, so a second derivative reaches the inputs behind it through its own backward.
    """
    graph, pass_ = op.backward_graph(x.dtype), _Evaluation(op, x, rank, known)
    results = [graph["results"][op.gradient_of(o)] for o in wanted]
    pass_.run(graph["nodes"], [node for result in results for node in result if node >= 0])
    gradients = []
    for o, (node, factor, addend) in zip(wanted, results, strict=True):
        g = pass_.values[node] if factor < 0 else pass_.values[node] * pass_.values[factor]
        g = pass_.spread(g if addend < 0 else g + pass_.values[addend], o.kind)
        if o.kind == "element":
            gradients.append(_rounded(g, DTYPES.get(o.fixed_dtype, x.dtype)))
        elif o.kind == "group":
            gradients.append(_rounded(g, known[o.name].dtype).contiguous())
        else:
            like = known[o.name]
            aligned = pass_.read(o, torch.empty(like.shape, device="meta")).shape
            gradients.append(g.sum_to_size(aligned).reshape(like.shape).to(like.dtype))
    return gradients
