"""What the native module tells of one pass of one op."""

from typing import Any, NamedTuple


class Operand(NamedTuple):
    name: str
    kind: str  # element, column, group, row or scalar
    rule: str  # its dtype: op, arithmetic, either or fixed
    fixed_dtype: int  # a normkiln_dtype, or 0
    optional: bool
    default: float
    used_in: int  # a bit for each of the op's dtypes in which the kernel reads it, by normkiln_dtype less one
    is_output: bool

    @property
    def tells_dtype(self) -> bool:
        return self.kind == "element" and self.rule == "op"


class Entry(NamedTuple):
    number: int
    op: str
    pass_: str
    inputs: tuple[Operand, ...]  # both in the order of the C struct, which for an op file is the file's
    outputs: tuple[Operand, ...]

    @classmethod
    def read(cls, native: Any) -> "Entry":
        number, op, pass_, fields = native
        operands = list(map(Operand._make, fields))
        return cls(number, op, pass_, *(tuple(o for o in operands if o.is_output is side) for side in (False, True)))
