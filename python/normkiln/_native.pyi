from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = tuple[NDArray[Any], int] | None  # with its normkiln_dtype
_Operand: TypeAlias = tuple[str, str, str, bool, bool]  # name, kind, dtype rule, whether an output, whether optional

version: str

def entries() -> list[tuple[tuple[str, str], tuple[object, list[_Operand], list[_Operand]]]]:
    """For each (op, pass), its entry and its signature's tensors and scalars."""

def run(
    entry: object, tensors: list[_Array], scalars: tuple[float, ...], normalized_rank: int, threads: int, /
) -> tuple[int, str] | None:
    """Takes the operands in the signature's order. A refusal is a normkiln_status and its message."""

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

def watch_shapes(start: bool, /) -> list[tuple[tuple[int, int, int, int, int, int], int]]:
    """Starts or ends one watch. Returns how often each (form, backward, dtype, rows, width, pixels) has been seen."""
