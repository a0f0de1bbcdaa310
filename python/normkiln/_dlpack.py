"""Views a DLPack tensor as a NumPy array. numpy.from_dlpack would refuse bf16, and before 2.2.5 forbid writing."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from normkiln import _native
from normkiln._dtypes import BY_CODE, unknown_dtype


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


class _Memory:
    """The base of the array. The capsule is never marked as used, so it frees the tensor when this goes."""

    def __init__(self, capsule: object, **interface: object) -> None:
        self.capsule = capsule
        self.__array_interface__ = {"version": 3, **interface}


def view(name: str, exporter: Any, written: bool) -> NDArray[Any]:
    if not hasattr(exporter, "__dlpack__"):
        raise TypeError(f"{name} is a {type(exporter).__name__}; expected a NumPy array or a DLPack tensor")
    if not _native.is_dlpack_host(exporter.__dlpack_device__()[0]):
        raise ValueError(f"{name} is not in the CPU's memory")
    if hasattr(exporter, "is_neg") and exporter.is_neg():  # torch would export it without its sign
        raise ValueError(f"{name} is a lazily negated view; pass its resolve_neg()")
    try:
        capsule = exporter.__dlpack__(max_version=(1, 0))
    except TypeError:  # it predates DLPack 1.0
        capsule = exporter.__dlpack__()
    tensor = _native.read_dlpack(capsule)
    if tensor is None:
        raise TypeError(f"{name} exports a capsule that is not of DLPack 0 or 1")
    address, code, shape, strides, read_only = tensor
    if written and read_only:
        raise ValueError(
            f"{name} is read-only, or exports a copy, or a DLPack capsule from before 1.0, which cannot allow writing; "
            "pass a writable NumPy array"
        )
    dtype = BY_CODE.get(code)
    if dtype is None:
        raise unknown_dtype(name, getattr(exporter, "dtype", "of another kind"))
    if 0 in shape:
        return np.empty(shape, dtype)
    if address == 0:
        raise ValueError(f"{name} has elements, but no memory")
    size = dtype.itemsize
    steps = None if strides is None else tuple(stride * size for stride in strides)
    memory = _Memory(capsule, typestr=f"=u{size}", data=(address, read_only), shape=tuple(shape), strides=steps)
    return np.asarray(memory).view(dtype)
