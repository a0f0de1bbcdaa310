from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = tuple[NDArray[Any], int] | None  # with its normkiln_dtype
_Operand: TypeAlias = tuple[str, str, str, int, bool, float, int]  # as _entry.Operand
_Entry: TypeAlias = tuple[int, str, str, list[_Operand], list[_Operand], int, int]  # as _entry.Entry

version: str

def norm_entries() -> list[_Entry]: ...
def shipped_ops() -> list[tuple[str, list[_Entry]]]:
    """For each op file, its description and its passes."""

def open_library(content: bytes, /) -> object:
    """Loads a copy of a shared library, for good. A RuntimeError says why it is refused."""

def load_ops(library: object, /) -> list[tuple[str, list[_Entry]]]:
    """As shipped_ops, for an open library."""

def use_kernels(library: object | None, /) -> list[str]:
    """Puts an open library's own kernels, or none, in front of the shipped ones. Gives their names."""

def run(entry: int, operands: list[_Array | float], normalized_rank: int, threads: int, /) -> tuple[int, str] | None:
    """Takes the entry's inputs and then its outputs. A refusal is a normkiln_status and its message."""

def run_on_tensors(entry: int, form: int, places: bytes, normalized_rank: int, /, *operands: Any) -> str | None:
    """Each operand, a plain tensor of torch, a number or None, has a place among the entry's inputs and then outputs.

    One whose place lies behind those is ignored. The result says why the call is refused.
    """

def stop_noting() -> None:
    """From now on, this thread's calls are neither counted nor recorded."""

def is_dlpack_host(device_type: int, /) -> bool: ...
def read_dlpack(capsule: object, /) -> tuple[int, int, list[int], list[int] | None, bool] | None:
    """The address, the normkiln_dtype or 0, the shape, the strides in elements, and whether it is read-only.

    None for anything but an unused capsule of DLPack 0 or 1.
    """

def torch_operators() -> list[tuple[str, list[tuple[str, str]], list[str]]]:
    """For each operator, the types and names of the arguments that our kernel reads, and the names of its results."""

def load_torch(path: bytes, /) -> None: ...
def set_kernel(operator: str, key: str, registered: bool, /) -> None: ...
def keep_error(error: BaseException, message: str, /) -> None: ...
def call_counts() -> list[int]:
    """For each form, the forward's and then the backward's."""

def entry_calls(entry: int, /) -> int:
    """How often the pass of an op file has run for torch."""

def watch_shapes(start: bool, /) -> list[tuple[tuple[int, ...], int]]:
    """Starts or ends one watch. Gives how often each (form, backward, dtype, rows, width, pixels, entry) was seen."""
