"""A formula's backward in torch's operators, which autograd can differentiate again.

It has only the tensors that the kernel would have read. An output stands for its node, so the inputs behind it are
never asked for, and a second derivative reaches them through that output's own backward.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln.torch._formula import Formula, Rows, arguments


class Derivative:
    def __init__(self, formula: Formula, rows: Rows, known: Sequence[Any]) -> None:
        """`known` has the forward's inputs and outputs, with None for those that were not saved."""
        self._formula, self._rows, self._known = formula, rows, known
        # In f32 and f64 `stored` rounds nothing, which makes some nodes equal. The first of them holds the value.
        self._first: list[int] = []
        seen: dict[object, int] = {}
        for node, (fn, args) in enumerate(formula.nodes):
            firsts = tuple(self._first[a] for a in arguments(fn, args))
            if fn == "stored" and rows.x.dtype == rows.wide:
                self._first.append(firsts[0])
            else:
                self._first.append(seen.setdefault((fn, firsts) if firsts else node, node))
        outputs = zip(formula.results, known[len(formula.inputs) :], strict=True)
        self._values: dict[int, Tensor] = {self._first[node]: y.to(rows.wide) for node, y in outputs if y is not None}

    def gradients(self, arriving: Sequence[Tensor | None], wanted: Mapping[int, Any]) -> dict[int, Tensor]:
        """`wanted` has the shape and dtype of inputs, by their places."""
        formula, rows = self._formula, self._rows
        mask = sum(1 << place for place in wanted)
        shares: dict[int, Tensor] = {}  # of x's shape, or of one value a row if that is all that the node has

        def add(node: int, share: Tensor) -> None:
            if not formula.is_element[node]:
                share = share.sum(rows.dims, keepdim=True)
            shares[node] = shares[node] + share if node in shares else share

        for node, gradient in zip(formula.results, arriving, strict=True):
            if gradient is not None:
                add(node, gradient.to(rows.wide))
        totals = {}
        for node in reversed(range(len(formula.nodes))):
            fn, args = formula.nodes[node]
            if node not in shares or not formula.sources[node] & mask:
                continue
            g = shares.pop(node)
            if fn == "input":
                totals[args[0]] = self._total(g, args[0], *wanted[args[0]])
            for which, argument in enumerate(arguments(fn, args)):
                if formula.sources[argument] & mask:
                    add(argument, self._share(node, which, g))
        unreached = {place: like for place, like in wanted.items() if place not in totals}
        return totals | {place: rows.x.new_zeros(shape, dtype=dtype) for place, (shape, dtype) in unreached.items()}

    def _total(self, g: Tensor, place: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        aligned = self._rows.read(self._formula.inputs[place], torch.empty(shape, device="meta")).shape
        total: Tensor = g.sum_to_size(aligned).reshape(shape)
        return (total.clamp(-448, 448) if dtype == torch.float8_e4m3fn else total).to(dtype)

    def _value(self, wanted: int) -> Tensor:
        formula, values, first = self._formula, self._values, self._first
        wanted = first[wanted]
        pending = [wanted]  # a long formula is deeper than Python's stack
        while wanted not in values:
            node = pending[-1]
            fn, args = formula.nodes[node]
            if missing := [first[a] for a in arguments(fn, args) if first[a] not in values]:
                pending.append(missing[0])
                continue
            if fn == "input":
                operand, value = formula.inputs[args[0]], self._known[args[0]]
                if value is None and not operand.optional:
                    raise RuntimeError(f"normkiln: {formula.name}: this gradient needs {operand.name}, which is gone")
                values[node] = self._rows.read(operand, value)
            elif fn == "number":
                values[node] = self._rows.number(args[0])
            else:
                values[node] = self._rows.apply(fn, [values[first[a]] for a in args])
            pending.pop()
        return values[wanted]

    def _share(self, node: int, which: int, g: Tensor) -> Any:
        """What g gives one of a node's arguments. A rule uses the node's own value where it can: that may be all."""
        rows, value = self._rows, self._value
        fn, args = self._formula.nodes[node]
        match fn, which:
            case ("add" | "stored", _) | ("sub", 0) | ("fma", 2):
                return g
            case "sub" | "neg", _:
                return -g
            case "mul" | "fma", _:
                return g * value(args[1 - which])
            case "div", _:
                return (g if which == 0 else -g * value(node)) / value(args[1])
            case "abs", _:
                return g * value(args[0]).sign()
            case "min" | "max", _:
                own, other = value(args[which]), value(args[1 - which])
                return torch.where(own > other if fn == "min" else own < other, 0, torch.where(own == other, g / 2, g))
            case "sqrt", _:
                return g / (2 * value(node))
            case "exp", _:
                return g * value(node)
            case "tanh", _:
                return g * (1 - value(node).square())
            case "sigmoid", _:
                return g * value(node) * (1 - value(node))
            case "relu", _:
                return torch.where(value(node) <= 0, 0, g)
            case "silu", _:
                sigmoid = value(args[0]).sigmoid()
                return g * sigmoid * (1 + value(args[0]) * (1 - sigmoid))
            case "gelu" | "gelu_tanh", _:
                approximate = "none" if fn == "gelu" else "tanh"
                return torch.ops.aten.gelu_backward(g, value(args[0]).expand_as(g), approximate=approximate)
            case "row_sum", _:
                return g.expand_as(rows.x)
            case "row_mean", _:
                return (g / math.prod(rows.x.shape[-rows.rank :])).expand_as(rows.x)
            case "row_max", _:
                is_largest = value(args[0]).expand_as(rows.x) == value(node)
                return g / is_largest.sum(rows.dims, keepdim=True) * is_largest
            case "layer_norm" | "rms_norm", 0:
                xhat, rstd = rows.normalise(fn, value(args[0]), value(args[1]))
                across = g - xhat * rows.mean(g * xhat)
                return (across - rows.mean(g) if fn == "layer_norm" else across) * rstd
        raise RuntimeError(f"normkiln: {self._formula.name}: {fn} has no derivative")
