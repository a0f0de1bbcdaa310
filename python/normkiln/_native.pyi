from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = tuple[NDArray[Any], int] | None  # with its normkiln_dtype
_Operand: TypeAlias = tuple[str, str, str, int, bool, float, int, bool]  # as _entry.Operand
_Entry: TypeAlias = tuple[int, str, str, list[_Operand]]  # for _entry.Entry

version: str
sources: str  # a digest of all that the compiler of this build makes kernels from

class Refused(RuntimeError):
    """No kernel took a call. Its arguments are a normkiln_status and a message."""

def norm_entries() -> list[_Entry]:
    """Both passes of both norms, under new numbers each time."""

def open_library(content: bytes, /) -> object:
    """Loads a copy of a shared library, for good. A RuntimeError says why it is refused."""

def load_ops(library: object | None, /) -> tuple[str, list[tuple[str, list[_Entry]]]]:
    """Of an open library, or the shipped one: the graphs, and for each op file its description and its passes."""

def use_kernels(library: object | None, /) -> list[str]:
    """Puts an open library's own kernels, or none, in front of the shipped ones. Gives their names."""

def cpu_target() -> str:
    """The best one that this process may run, as --targets names it."""

def run(entry: int, operands: list[_Array | float], normalized_rank: int, threads: int, /) -> tuple[int, str] | None:
    """Takes the entry's inputs and then its outputs. A refusal is a normkiln_status and its message."""

def is_dlpack_host(device_type: int, /) -> bool: ...
def read_dlpack(capsule: object, /) -> tuple[int, int, list[int], list[int] | None, bool] | None:
    """The address, the normkiln_dtype or 0, the shape, the strides in elements, and whether it is read-only.

    None for anything but an unused capsule of DLPack 0 or 1.
    """

def load_torch(path: bytes, /) -> None: ...
def run_on_tensors(launch: tuple[int, int, bytes, bytes, bytes], /, *values: Any) -> Any:
    """Gives one new tensor or a tuple of them, or raises Refused. The values are plain tensors, numbers or None.

    `launch` has the entry, normalized_rank, the places of the values and of the results among the entry's inputs and
    outputs, and the order of the results' dimensions in memory. A value in a result's place lends it shape and dtype.
    One in the place of another output is written.
    """

def holds(guards: tuple[Any, ...], attributes: dict[str, Any], /) -> bool:
    """A guard is (holder, key, value, type). It holds if its place has that value, or an equal one of that type.

    A place is an item of a dict, of a class's or for None of `attributes`, or else an attribute. With a tuple for
    a key it is the result of that call, with None the holder itself, and with an int an argument. Nothing reads as ...
    """

def repeat(memo: tuple[Any, ...] | None, module: object, arguments: tuple[Any, ...], /) -> Any:
    """`memo` has a class, a count of arguments, guards, and then functions, each with the places of its arguments.

    If all of that fits and each function but the last gives True, the result is the last one's. Otherwise it is None.
    """

def set_kernel(aten_operator: str, key: str, registered: bool, /) -> None: ...
def why_declined() -> int:
    """The normkiln_status for which this thread's call went to a kernel of torch's."""

def keep_error(error: BaseException, message: str, /) -> None:
    """Torch's C interface swallows exceptions, so that of such a kernel is left here."""

def stop_noting() -> None:
    """From now on, this thread's calls are neither counted nor recorded."""

def entry_calls(entry: int, /) -> int: ...
def watch_shapes(start: bool, /) -> list[tuple[tuple[int, str, int, int, int, str, int], int]]:
    """Starts or ends one watch. Counts each (entry, dtype, rows, width, pixels, parameters, lacks statistics)."""
