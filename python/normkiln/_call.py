"""Turns Python's arguments into those of the C interface, and its refusals into exceptions."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from normkiln import _dlpack, _native
from normkiln._dtypes import BY_CODE, CODES, unknown_dtype
from normkiln._entry import Entry

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Array | _dlpack.SupportsDLPack
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class ShapeMismatch(ValueError):
    """A tensor's shape, or normalized_shape, does not fit the shape of x."""

    __module__ = "normkiln"


ENTRIES = {(entry.op, entry.pass_): entry for entry in map(Entry.read, _native.norm_entries())}
_CACHE_LINE, _LEAST_ALIGNED_BYTES = 64, 4 << 20
_ERRORS = {1: ValueError, 2: ShapeMismatch, 3: NotImplementedError, 4: MemoryError}  # by normkiln_status


def as_array(name: str, tensor: Any, written: bool = False) -> Array:
    if type(tensor) is np.ndarray:
        return tensor
    if not isinstance(tensor, np.ndarray):
        return _dlpack.view(name, tensor, written)
    if np.ma.isMaskedArray(tensor):  # type: ignore[no-untyped-call, unused-ignore]
        raise TypeError(f"{name} is a masked array, whose mask would be ignored")
    return np.asarray(tensor)


def operand(name: str, array: Array, written: bool, fixed_dtype: int = 0) -> tuple[Array, int]:
    if fixed_dtype and array.dtype != BY_CODE[fixed_dtype]:
        raise unknown_dtype(name, array.dtype, BY_CODE[fixed_dtype])
    dtype = fixed_dtype or CODES.get(array.dtype)
    if dtype is None:
        raise unknown_dtype(name, array.dtype)
    flags = array.flags
    if written and not flags.aligned:
        raise ValueError(f"{name} has an address or strides that are not multiples of its {array.itemsize} bytes")
    if written and not flags.writeable:
        raise ValueError(f"{name} is read-only")
    return array if flags.aligned else array.copy(), dtype


def normalized_dimensions(x: Array, normalized_shape: Shape) -> tuple[int, ...]:
    if type(normalized_shape) is int and x.shape[-1:] == (normalized_shape,):
        return (normalized_shape,)
    sizes = normalized_shape if isinstance(normalized_shape, (tuple, Sequence)) else (normalized_shape,)
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"normalized_shape is {normalized_shape!r}; expected an int or a sequence of them") from None
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeMismatch(f"normalized_shape is {shape}; expected one or more of the last sizes of x {x.shape}")
    return shape


def new_like(x: Array, dtype: np.dtype[Any], row_major: bool = False) -> Array:
    """By default keeps the order of the dimensions in memory, which keeps channels-first data on its own kernels."""
    if 0 in x.strides and any(size > 1 and step == 0 for size, step in zip(x.shape, x.strides, strict=True)):
        row_major = True
    size = x.size * dtype.itemsize
    if size < _LEAST_ALIGNED_BYTES:
        return np.empty_like(x, dtype, "C" if row_major else "K")
    # Streaming stores want whole cache lines, and NumPy aligns only to 16 bytes.
    room = np.empty(size + _CACHE_LINE, np.uint8)
    order = sorted(range(x.ndim), key=lambda d: 0 if row_major else -abs(x.strides[d]))
    dense: Array = np.ndarray([x.shape[d] for d in order], dtype, room, -room.ctypes.data % _CACHE_LINE)
    return dense.transpose(np.argsort(order))


def run(entry: Entry, operands: list[Any], normalized_rank: int, threads: int, renamed: Mapping[str, str]) -> None:
    """`renamed` has the user's names for tensors, where they differ from the signature's."""
    if operator.index(threads) < 1:
        raise ValueError(f"threads is {threads}; expected 1 or more")
    if refusal := _native.run(entry.number, operands, normalized_rank, threads):
        status, message = refusal
        raise _ERRORS.get(status, RuntimeError)(re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), message))


class Pass:
    """One pass of a norm, run as its signature describes it.

    `results` are the outputs that a call returns, in the order of the C struct, and allocates unless they are given.
    """

    def __init__(self, op: str, pass_: str, results: Sequence[str], renamed: Mapping[str, str]) -> None:
        self._entry = entry = ENTRIES[op, pass_]
        self._renamed = renamed
        self._tensors = [
            (renamed.get(o.name, o.name), o.kind, o.rule, o in entry.outputs, o.optional, o.name in results)
            for o in (*entry.inputs, *entry.outputs)
            if o.kind != "scalar"
        ]
        # A column's gradient d<name> has the dtype of <name>, or of the first column if the pass does not take that.
        columns = [name for name, kind, _, written, *_ in self._tensors if kind == "column" and not written]
        self._dtype_like = {
            name: name[1:] if name[1:] in columns else next(iter(columns), "") for name, *_ in self._tensors
        }

    def run(self, given: dict[str, Any], eps: float, normalized_shape: Shape, threads: int) -> list[Array]:
        """`given` has the tensors by the user's names, and is changed."""
        x = given["x"] = as_array("x", given["x"])
        shape = normalized_dimensions(x, normalized_shape)
        results: list[Any] = []
        operands: list[Any] = [eps]
        for name, kind, rule, written, optional, returned in self._tensors:
            tensor = given.get(name)
            if tensor is None and returned:
                tensor = _allocate(kind, rule, x, shape, given.get(self._dtype_like[name]))
                operands.append((tensor, CODES[tensor.dtype]))
            elif tensor is None and optional:
                operands.append(None)
            else:
                if type(tensor) is not np.ndarray:
                    tensor = given[name] = as_array(name, tensor, written)
                operands.append(operand(name, tensor, written))
            if returned:
                results.append(tensor)
        run(self._entry, operands, len(shape), threads, self._renamed)
        return results


def _allocate(kind: str, rule: str, x: Array, normalized_shape: tuple[int, ...], like: Array | None) -> Array:
    dtype = x.dtype
    if rule == "arithmetic" and dtype != np.float64:
        dtype = np.dtype(np.float32)
    elif rule == "either" and like is not None:
        dtype = like.dtype
    if kind == "element":
        return new_like(x, dtype)
    return np.empty(normalized_shape if kind == "column" else x.shape[: -len(normalized_shape)], dtype)
