"""An op file's formula in torch's operators, for the calls that no kernel takes."""

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normkiln._entry import Operand
from normkiln._op_files import OpFile
from normkiln.torch._no_backward import without_backward
from normkiln.torch._normalise import normalise

FLOATS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3, torch.float64: 4}  # to normkiln_dtype
I8, F8E4M3 = 5, 6
BY_CODE = {code: dtype for dtype, code in FLOATS.items()} | {I8: torch.int8, F8E4M3: torch.float8_e4m3fn}

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "abs": torch.abs,
    "min": torch.minimum,
    "max": torch.maximum,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class Rows:
    """The shape and dtype of one call. x may be a proxy of torch.fx, so nothing here branches on it."""

    def __init__(self, x: Tensor, rank: int) -> None:
        self.x, self.rank = x, rank
        self.dims = tuple(range(-rank, 0))
        self.wide = torch.promote_types(x.dtype, torch.float32)

    def number(self, value: float) -> Tensor:
        return self.x.new_full((), value, dtype=self.wide)

    def read(self, operand: Operand, value: Any) -> Tensor:
        if operand.kind == "scalar" or value is None:
            return self.number(operand.default if value is None else value)
        wide: Tensor = value.to(self.wide)
        if operand.kind != "row":
            return wide
        if isinstance(wide, Tensor) and isinstance(self.x, Tensor) and wide.dim() == 1 and wide.shape[0] != 1:
            wide = wide.reshape(self.x.shape[: -self.rank])
        return wide.reshape(wide.shape + (1,) * (self.x.dim() - wide.dim()))

    def mean(self, v: Tensor) -> Tensor:
        return v.expand_as(self.x).mean(self.dims, keepdim=True)

    def normalise(self, fn: str, v: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        return normalise(v.expand_as(self.x), self.dims, eps, centres=fn == "layer_norm")

    def apply(self, fn: str, args: Sequence[Tensor]) -> Tensor:
        if fn in _POINTWISE:
            return _POINTWISE[fn](*args)
        v = args[0]
        if fn == "stored":
            # A cast would round the gradient too. The error is exact, and NaN only where v is not finite.
            error = (v - v.to(self.x.dtype).to(self.wide)).detach()
            return v - error.nan_to_num(0, math.inf, -math.inf)
        if fn in ("layer_norm", "rms_norm"):
            return self.normalise(fn, v, args[1])[0]
        if fn == "row_mean":
            return self.mean(v)
        whole = v.expand_as(self.x)
        return whole.sum(self.dims, keepdim=True) if fn == "row_sum" else whole.amax(self.dims, keepdim=True)

    def write(self, operand: Operand, value: Tensor, copy: bool) -> Tensor:
        if operand.kind == "row":
            return value.expand_as(self.x.new_empty(self.x.shape[: -self.rank] + (1,) * self.rank)).clone()
        value = value.expand_as(self.x)
        if operand.fixed_dtype == I8:
            value = value.detach().nan_to_num(0).round().clamp(-128, 127)
        elif operand.fixed_dtype == F8E4M3:
            value = value.clamp(-448, 448)
        return value.to(BY_CODE.get(operand.fixed_dtype, self.x.dtype), copy=copy).contiguous()


class Formula:
    """Each node is a function and its arguments: earlier nodes, or a number, or the place of an input."""

    def __init__(self, op: OpFile) -> None:
        description = json.loads(op.description)
        self.name, self.inputs, self.outputs = op.name, op.forward.inputs, op.forward.outputs
        places = {operand.name: place for place, operand in enumerate(self.inputs)}
        self.nodes: list[tuple[str, list[Any]]] = [
            (fn, [places[args[0]]] if fn == "input" else args) for fn, *args in description["nodes"]
        ]
        self.results: list[int] = [description["results"][operand.name] for operand in self.outputs]
        self.sources: list[int] = []  # for each node, a bit for each input that it depends on
        for fn, args in self.nodes:
            own = 1 << args[0] if fn == "input" else 0
            self.sources.append(functools.reduce(operator.or_, (self.sources[a] for a in arguments(fn, args)), own))
        self.lacks_backward = ""  # or the error
        if any(operand.fixed_dtype in (I8, F8E4M3) for operand in self.outputs):
            self.lacks_backward = f"normkiln: {self.name} has no backward, since it has an i8 or f8e4m3 output"
        self.is_element: list[bool] = []  # for each node, whether it differs along a row
        for fn, args in self.nodes:
            if fn == "input":
                self.is_element.append(self.inputs[args[0]].kind in ("element", "column"))
            else:
                inherits = not fn.startswith("row_") and any(self.is_element[a] for a in arguments(fn, args))
                self.is_element.append(inherits or fn.endswith("_norm"))

    def run(self, inputs: Sequence[Any], rank: int) -> tuple[Tensor, ...]:
        rows = Rows(inputs[0], rank)
        values: list[Tensor] = []
        for fn, args in self.nodes:
            if fn == "input":
                values.append(rows.read(self.inputs[args[0]], inputs[args[0]]))
            elif fn == "number":
                values.append(rows.number(args[0]))
            else:
                values.append(rows.apply(fn, [values[a] for a in args]))
        outputs = []
        for place, node in enumerate(self.results):
            shared = self.nodes[node][0] == "input" or node in self.results[:place]
            operand, value = self.outputs[place], values[node]
            if self.lacks_backward and operand.fixed_dtype != I8:
                value = without_backward(value, self.lacks_backward)
            outputs.append(rows.write(operand, value, shared))
        return tuple(outputs)

    def check(self, inputs: Sequence[Any], rank: int) -> None:
        """Refuses what a kernel would, where torch's operators would broadcast or promote."""
        x, first = inputs[0], self.inputs[0].name
        if x.dtype not in FLOATS:
            raise self._refusal(f"{first} has dtype {x.dtype}", "float32, float16, bfloat16 or float64")
        if not 1 <= rank <= x.dim():
            raise self._refusal(f"normalized_rank is {rank}", f"1 or more, and at most the rank of {tuple(x.shape)}")
        for operand, tensor in zip(self.inputs, inputs, strict=True):
            if operand.kind == "scalar" or tensor is None:
                continue
            if tensor.device != x.device:
                raise self._refusal(f"{operand.name} is on {tensor.device}", f"{x.device}, like {first}")
            own = dtype_of(operand, x.dtype)
            if tensor.dtype != own and not (operand.rule == "either" and tensor.dtype == x.dtype):
                either = f"{x.dtype} or " if operand.rule == "either" and own != x.dtype else ""
                raise self._refusal(f"{operand.name} has dtype {tensor.dtype}", f"{either}{own}")
            if not _fits(operand.kind, tensor.shape, x.shape, rank):
                whole = f"{first} {tuple(x.shape)}"
                expected = {
                    "element": f"that of {whole}",
                    "column": f"the last {rank} of the sizes of {whole}, behind any that broadcast",
                    "row": f"all but the last {rank} of the sizes of {whole}, or 1 in the place of any",
                }
                raise self._refusal(f"{operand.name} has shape {tuple(tensor.shape)}", expected[operand.kind])

    def _refusal(self, came: str, expected: str) -> RuntimeError:
        return RuntimeError(f"normkiln: {self.name}: {came}; expected {expected}")


def arguments(fn: str, args: list[Any]) -> list[int]:
    return [] if fn in ("input", "number") else args


def dtype_of(operand: Operand, dtype: torch.dtype) -> torch.dtype:
    if operand.rule == "op":
        return dtype
    return BY_CODE.get(operand.fixed_dtype, torch.float64 if dtype == torch.float64 else torch.float32)


def _fits(kind: str, shape: torch.Size, whole: torch.Size, rank: int) -> bool:
    if kind == "element":
        return shape == whole
    if len(shape) > len(whole):
        return False
    leading = whole[:-rank]
    if kind == "column":
        return shape[-rank:] == whole[-rank:] and _broadcasts(shape, whole[len(whole) - len(shape) :])
    if len(shape) >= len(leading) and _broadcasts(shape, (*leading, *[1] * (len(shape) - len(leading)))):
        return True
    return _broadcasts(shape, [1] * len(shape)) or (len(shape) == 1 and shape[0] == math.prod(leading))


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return all([size == wanted or size == 1 for size, wanted in zip(shape, to, strict=True)])
