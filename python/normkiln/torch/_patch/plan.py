"""The ways in which a kernel can stand for a module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkiln.torch._call.autograd import Call, Order, wants_gradient
from normkiln.torch._call.op import Op
from normkiln.torch._ops import private, shipped


class Spelling(NamedTuple):
    op: Any  # an Op, unless a narrowed build lacks it
    prepare: Callable[[Tensor], Tensor] | None = None  # makes the kernel's weight from the module's
    note: str = ""
    keeping: Op | None = None  # the same, which gives a copy of x first
    to_f32: "Spelling | None" = None  # the same, with an f32 result for an x in 16 bits


def _llama(name: str, **how: Any) -> Op | None:
    return private(name, "rms_norm_llama", **how or {"in_place_of": {"x": "kept"}})


_LLAMA_TO_F32 = Spelling(_llama("llama_f32", without="kept"), keeping=_llama("llama_f32"))
_OTHERS = "rms_norm_gemma layer_norm_heads gated_rms_norm gated_rms_norm_qwen gated_rms_norm_mamba"

# Of those that fit equally well, the first is taken.
SPELLINGS = (
    Spelling(shipped("layer_norm")),
    Spelling(shipped("rms_norm")),
    Spelling(shipped("rms_norm_llama"), keeping=_llama("llama"), to_f32=_LLAMA_TO_F32),
    *(Spelling(shipped(name)) for name in _OTHERS.split()),
    *(
        Spelling(shipped(name), lambda w: w + 1, "with 1 + weight")
        for name in ("layer_norm", "rms_norm", "rms_norm_llama")
    ),
    # For a weight that differs by head and is rounded once. With a 16-bit weight, that subtraction is all but exact.
    Spelling(shipped("rms_norm_gemma"), lambda weight: weight.float() - 1, "with weight - 1"),
)


class Rows(NamedTuple):
    """How the kernel has to see the tensors. The views stand outside the op, so autograd follows them."""

    name: str
    rank: int = 1
    element: Callable[[Tensor], Tensor] | None = None
    column: Callable[[Tensor], Tensor] = lambda column: column
    back: Callable[[Tensor], Tensor] = lambda y: y

    def seen(self, x: Tensor) -> Tensor:
        return x if self.element is None else self.element(x)


class Plan(NamedTuple):
    spelling: Spelling
    rows: Rows
    weight: str | None  # the names of the module's tensors
    bias: str | None
    eps: float
    order: Order = ()  # of y, as the kernel sees it
    widens: torch.dtype | None = None  # no kernel takes its mix of dtypes, so it runs in f32, for a result of this one
    is_torchs: bool = False  # the module only calls torch's LayerNorm, perhaps between two permutations
    copies_inputs: bool = False  # the module's backward does not read them, so its caller may overwrite them
    copies_constants: bool = False  # the same, if they need no gradient

    def for_constants(self) -> "Plan":
        return self._replace(copies_inputs=self.copies_inputs or self.copies_constants)

    def is_direct(self, trains: bool) -> bool:
        """Whether run() only calls the op."""
        return not (self.rows.element or self.spelling.prepare or self.widens or (trains and self.copies_inputs))

    def inputs(self, *values: Any) -> list[Any]:
        named = dict(zip(("x", "gate", "weight", "bias", "eps"), values, strict=True))
        return [named[name] for name in self.spelling.op.graph["inputs"]]

    def run(self, *tensors: Any) -> Any:
        """Takes x, gate, weight and bias. Raises Refused."""
        (op, prepare, _, keeping, _), rows, trains = self.spelling, self.rows, wants_gradient(tensors)
        own: Any = [t if t is None else t.float() for t in tensors] if self.widens else tensors
        x, gate, weight, bias = own
        if trains and self.copies_inputs and (x is tensors[0] or (gate is not None and gate is tensors[1])):
            op, x, gate = (
                (keeping, x, gate)
                if keeping and x.itemsize == 2
                else (op, x.clone(), None if gate is None else gate.clone())
            )
        if prepare is not None:
            weight = prepare(weight)
        if rows.element is not None:
            x, gate = [t if t is None else rows.element(t) for t in (x, gate)]
            weight, bias = [t if t is None else rows.column(t) for t in (weight, bias)]
        y = Call.of(op, rows.rank, self.order)(self.inputs(x, gate, weight, bias, self.eps), trains)
        y = rows.back(y[-1] if type(y) is tuple else y)
        return y.to(self.widens) if self.widens else y

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.spelling.op.name, self.spelling.note, self.rows.name]))
