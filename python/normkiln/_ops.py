"""Op files as functions on arrays."""

import itertools
import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from normkiln._call import Array, ShapeMismatch, as_array, new_like, operand, run
from normkiln._dtypes import BY_CODE
from normkiln._entry import Entry, Operand
from normkiln._op_files import SHIPPED, Function, Library, OpFile, read_library, with_wide

_OPTIONS = ("normalized_rank", "threads")


class Forward(Function):
    def __init__(self, op: OpFile, wide: OpFile) -> None:
        super().__init__(op, op.forward.inputs, _OPTIONS)
        self._entry, self._group = op.forward, op.width_multiple
        self._either = _either(op.forward, wide.forward)
        self._first_either = next((i for i, o in enumerate(op.forward.inputs) if o.name in self._either), 0)

    def __call__(self, /, *given: Any, normalized_rank: int = 1, threads: int = 1, **named: Any) -> Any:
        out = named.pop(self._out, None)
        operands = _read(self._entry.inputs, self._bind(given, named))
        x = operands[0][0]
        rank = _rank(x, normalized_rank)
        either = operands[self._first_either][0].dtype
        outputs = self._entry.outputs
        chosen = (None,) * len(outputs) if out is None else self._destinations(out, len(outputs))
        results = [
            _allocate(o, x, rank, either if o.name in self._either else x.dtype, self._group) if own is None else own
            for o, own in zip(outputs, chosen, strict=True)
        ]
        return _run(self._entry, operands, results, rank, threads)


class _Backward(Function):
    def __init__(self, op: OpFile, entry: Entry, wide: Entry) -> None:
        # Which tensors it needs depends on the dtype, and the runtime names one that is missing.
        self._inputs = [o._replace(optional=o.kind != "scalar") for o in entry.inputs]
        super().__init__(op, self._inputs, _OPTIONS, named=True)
        self.__doc__ = f"Returns {', '.join(o.name for o in entry.outputs)}; None for a column, group or row not given."
        self.__name__, self._entry = f"{op.name}_backward", entry
        self._either = _either(entry, wide)
        # One that is "either" tells the op's dtype only if no other does.
        telling = [o.name for o in entry.inputs if o.tells_dtype]
        self._telling = sorted(telling, key=lambda name: name in self._either)

    def __call__(self, /, *given: Any, normalized_rank: int = 1, threads: int = 1, **named: Any) -> Any:
        operands = _read(self._inputs, self._bind(given, named))
        arrays = {o.name: a[0] for o, a in zip(self._inputs, operands, strict=True) if isinstance(a, tuple)}
        x = next((arrays[name] for name in self._telling if name in arrays), None)
        if x is None:
            raise TypeError(f"{self.__name__} needs {' or '.join(self._telling)}, for the op's dtype")
        rank = _rank(x, normalized_rank)
        either = next((array for name, array in arrays.items() if name in self._either), x).dtype
        results: list[Array | None] = []
        for output in self._entry.outputs:
            if output.kind == "element":
                results.append(_allocate(output, x, rank, either if output.name in self._either else x.dtype))
            else:
                like = arrays.get(output.name[1:])
                results.append(None if like is None else np.empty(like.shape, like.dtype))
        return _run(self._entry, operands, results, rank, threads)


def _either(plain: Entry, wide: Entry) -> frozenset[str]:
    """The names of the tensors that have the op's dtype or f32, as each call has it."""
    pairs = zip((*plain.inputs, *plain.outputs), (*wide.inputs, *wide.outputs), strict=True)
    return frozenset(own.name for own, other in pairs if own.rule != other.rule)


def _read(inputs: Sequence[Operand], values: Sequence[Any]) -> list[Any]:
    operands: list[Any] = []
    for (name, kind, _, fixed_dtype, optional, *_), value in zip(inputs, values, strict=True):
        if kind == "scalar":
            if not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
                raise TypeError(f"{name} is a {type(value).__name__}; expected a number")
            operands.append(value)
        elif value is None and optional:
            operands.append(None)
        else:
            operands.append(operand(name, as_array(name, value), False, fixed_dtype))
    return operands


def _rank(x: Array, normalized_rank: int) -> int:
    rank = operator.index(normalized_rank)
    if not 1 <= rank <= x.ndim:
        raise ShapeMismatch(f"normalized_rank is {rank}; expected 1 or more, and at most the rank of {x.shape}")
    return rank


def _allocate(output: Operand, x: Array, rank: int, unless_fixed: np.dtype[Any], group: int = 1) -> Array:
    if output.kind != "element":
        last = (1,) * rank if output.kind == "row" else (math.prod(x.shape[-rank:]) // group,)
        return np.empty(x.shape[:-rank] + last, BY_CODE.get(output.fixed_dtype, np.promote_types(np.float32, x.dtype)))
    return new_like(x, BY_CODE.get(output.fixed_dtype, unless_fixed), row_major=True)


def _run(entry: Entry, operands: list[Any], results: Sequence[Any], rank: int, threads: int) -> Any:
    for (name, _, _, fixed_dtype, *_), result in zip(entry.outputs, results, strict=True):
        operands.append(None if result is None else operand(name, as_array(name, result, True), True, fixed_dtype))
    run(entry, operands, rank, threads, {})
    return results[0] if len(results) == 1 else tuple(results)


def _functions(files: Sequence[OpFile]) -> list[Function]:
    pairs = with_wide(files)
    backwards = [_Backward(op, op.backward, wide.backward) for op, wide in pairs if op.backward and wide.backward]
    return [*itertools.starmap(Forward, pairs), *backwards]


def load(path: str | os.PathLike[str]) -> Library:
    """Returns the ops of a shared library that normkiln-gen wrote, as functions like those of normkiln.ops.

    It reads the file as it is now. Functions from an earlier load keep their kernels.
    """
    return Library(_functions(read_library(path)), load, os.path.abspath(path))


def _shipped() -> Library:
    return ops


ops: Library = Library(_functions(SHIPPED), _shipped)
