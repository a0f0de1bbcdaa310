"""What the native module tells of one pass of one op."""

from typing import Any, NamedTuple


class Operand(NamedTuple):
    name: str
    kind: str  # element, column, row or scalar
    rule: str  # its dtype: op, arithmetic, either or fixed
    fixed_dtype: int  # a normkiln_dtype, or 0
    optional: bool
    default: float
    used_in: int  # the op's dtypes in which the kernel reads it, for has_dtype()


class Entry(NamedTuple):
    number: int
    op: str
    pass_: str
    inputs: tuple[Operand, ...]  # both in the order of the C struct, which for an op file is the file's
    outputs: tuple[Operand, ...]
    on_cpu: int  # the dtypes in which an op file has kernels, for has_dtype()
    on_cuda: int

    @classmethod
    def read(cls, native: Any) -> "Entry":
        number, op, pass_, inputs, outputs, on_cpu, on_cuda = native
        operands = (tuple(map(Operand._make, side)) for side in (inputs, outputs))
        return cls._make((number, op, pass_, *operands, on_cpu, on_cuda))


def has_dtype(dtypes: int, code: int) -> bool:
    return dtypes >> (code - 1) & 1 == 1
