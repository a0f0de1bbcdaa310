"""Op files as functions on torch's tensors."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from normkiln import _native
from normkiln._op_files import PRIVATE, SHIPPED, Function, Library, OpFile, read_library, with_wide
from normkiln.torch import _call
from normkiln.torch._call import fallbacks, formula
from normkiln.torch._call.autograd import Call, wants_gradient
from normkiln.torch._call.op import NORMS, Op
from normkiln.torch._internals import is_jit_tracing


@functools.cache
def _op_of(file: OpFile) -> Op:
    return Op(file, f"ops.{file.name}" if file.name in NORMS else file.name)


def shipped(name: str) -> Op | None:
    """A narrowed build may lack it."""
    return NORMS.get(name) or next((_op_of(file) for file in SHIPPED if file.name == name), None)


def private(name: str, counted_as: str, **how: Any) -> Op | None:
    return next((Op(file, counted_as, **how) for file in PRIVATE if file.name == f"private_{name}"), None)


def _described(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"


class Forward(Function):
    def __init__(self, file: OpFile, wide: OpFile) -> None:
        super().__init__(file, file.forward.inputs, ["normalized_rank"])
        self._op, self._wide = _op_of(file), _op_of(wide)
        self._either = next((i for i, o in enumerate(self._op.inputs) if o != self._wide.inputs[i]), 0)
        self._scalars = [place for place, o in enumerate(self._op.inputs) if o.kind == "scalar"]
        self._tensors = [place for place, o in enumerate(self._op.inputs) if o.kind != "scalar"]

    def __call__(self, /, *inputs: Any, normalized_rank: int = 1, **named: Any) -> Any:
        out = named.pop(self._out, None) if named else None
        if named or len(inputs) != self._most_positional:
            inputs = self._bind(inputs, named)
        rank = normalized_rank if type(normalized_rank) is int else operator.index(normalized_rank)
        for place in self._scalars:
            if type(inputs[place]) is not float:
                inputs = (*inputs[:place], self._number(place, inputs[place]), *inputs[place + 1 :])
        for place in self._tensors:
            tensor = inputs[place]
            if not isinstance(tensor, (Tensor, torch.fx.Proxy)) and (
                tensor is not None or self._names[place] in self._required
            ):
                raise TypeError(f"{self._names[place]} is a {type(tensor).__name__}; expected a tensor")
        op, x, either = self._op, inputs[0], inputs[self._either]
        if self._either and isinstance(either, torch.fx.Proxy):
            raise RuntimeError(
                f'normkiln: {self.__name__}: torch.fx cannot tell the dtype of an input that is "either"'
            )
        if self._either and either.dtype is torch.float32 and x.dtype in (torch.float16, torch.bfloat16):
            op = self._wide
        if out is not None:
            return self._into(op, inputs, rank, self._destinations(out, len(op.outputs)))
        return self._run(op, inputs, rank)

    def _run(self, op: Op, inputs: Sequence[Any], rank: int) -> Any:
        if type(result := _call.attempt(op, inputs, rank)) is not str:
            return result
        # Proxies have no shapes, and torch.jit.trace warns of each look at one.
        has_shapes = not is_jit_tracing() and not any([isinstance(a, torch.fx.Proxy) for a in inputs])
        if has_shapes and (misfit := op.misfit(inputs, rank)):
            raise RuntimeError(f"normkiln: {self.__name__}: {misfit}")
        return fallbacks.instead(formula.forward(op, rank, *inputs), result)

    def _into(self, op: Op, inputs: Sequence[Any], rank: int, out: Sequence[Any]) -> Any:
        for o, own in zip(op.outputs, out, strict=True):
            if own is not None and not isinstance(own, Tensor):
                raise TypeError(f"{self._out} has a {type(own).__name__} for {o.name}; expected a tensor or None")
        if any([a is b for i, a in enumerate(out) for b in out[:i] if a is not None]):
            raise RuntimeError(f"normkiln: {self.__name__}: {self._out}= has one tensor for two outputs")
        if wants_gradient([*inputs, *out]):
            raise RuntimeError(f"normkiln: {self.__name__}: {self._out}= passes no gradient, but a tensor requires one")
        if not is_dynamo_compiling() and _call.why_not([*inputs, *out]) is None:
            try:
                results = Call.of(op, rank).into(inputs, out)
                return results[0] if len(results) == 1 else tuple(results)
            except _native.Refused as refusal:
                if fallbacks.for_status(refusal.args[0]) is fallbacks.MISFIT:
                    raise RuntimeError(f"normkiln: {op.misfit(inputs, rank) or refusal.args[1]}") from None
        made = self._run(op, inputs, rank)
        pairs = list(zip(out, made if type(made) is tuple else [made], strict=True))
        for o, (own, new) in zip(op.outputs, pairs, strict=True):
            shapes = [new.shape, new.shape[:-rank], (new.numel(),)] if o.kind == "row" else [new.shape]
            if own is not None and (own.shape not in shapes or (own.dtype, own.device) != (new.dtype, new.device)):
                raise RuntimeError(
                    f"normkiln: {self.__name__}: {o.name} is {_described(own)}; expected {_described(new)}"
                )
        results = [new if own is None else own.copy_(new.view(own.shape)) for own, new in pairs]
        return results[0] if len(results) == 1 else tuple(results)

    def _number(self, place: int, value: Any) -> Any:
        if isinstance(value, (torch.fx.Proxy, torch.SymFloat)):
            return value
        # A tensor would lose its gradient without a word.
        if isinstance(value, (Tensor, str)) or not (isinstance(value, int) or hasattr(value, "__float__")):
            raise TypeError(f"{self._names[place]} is a {type(value).__name__}; expected a number")
        return float(value)


def load(path: str | os.PathLike[str]) -> Library:
    """Returns the ops of a shared library that normkiln-gen wrote, as functions like those of normkiln.torch.ops.

    It reads the file as it is now. Functions from an earlier load keep their kernels.
    """
    return Library([Forward(*pair) for pair in with_wide(read_library(path))], load, os.path.abspath(path))


def _shipped() -> Library:
    return ops


ops: Library = Library([Forward(*pair) for pair in with_wide(SHIPPED)], _shipped)
