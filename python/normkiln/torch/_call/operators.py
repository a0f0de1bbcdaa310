"""The two operators through which torch.compile sees the passes of any op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln._entry import Operand
from normkiln.torch._call import fallbacks, formula
from normkiln.torch._call.autograd import PLAIN, Backward, Call, Order, apply, wants_gradient
from normkiln.torch._call.op import OPS, Op, dtype_of
from normkiln.torch._internals import LIBRARY, below_autograd, is_eager

# A call's values stand in `tensors`, with None in the places of `scalars`.
_COMMON = "str op, int rank, int[] order, Tensor?[] tensors, float[] scalars"
LIBRARY.define(f"forward({_COMMON}, bool statistics) -> Tensor[]", tags=[torch.Tag.flexible_layout])
LIBRARY.define(f"backward({_COMMON}, ScalarType dtype, bool[] needs) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_forward, _backward = torch.ops.normkiln.forward.default, torch.ops.normkiln.backward.default


def _packed(op: Op, rank: int, order: Order, values: Sequence[Any]) -> tuple[Any, ...]:
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    return op.key, rank, list(order), tensors, [v for v in values if v is not None and not isinstance(v, Tensor)]


def _unpacked(op: Op, names: Sequence[str], tensors: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
    values, rest = list(tensors), iter(scalars)
    for place, name in enumerate(names):
        if op.operands[name].kind == "scalar":
            values[place] = next(rest)
    return values


def traced(op: Op, inputs: Sequence[Any], rank: int, order: Order) -> Any:
    """Dynamo refuses an autograd.Function that gets one tensor twice, but does not look inside an operator."""
    results = _forward(*_packed(op, rank, order, inputs), False)
    return results[0] if len(results) == 1 else tuple(results)


class _Traced(Call):
    def forward(self, inputs: Sequence[Any]) -> Any:
        return tuple(_forward(*_packed(self.op, self.rank, self.order, inputs), True))

    def backward(self, plan: Backward, values: Sequence[Any], arriving: Sequence[Any]) -> Any:
        return _backward(*_packed(self.op, self.rank, self.order, values), plan.dtype, plan.needs)


def _empty(call: Call, o: Operand, x: Tensor) -> Tensor:
    if o.kind != "element":
        return x.new_empty(call.op.shape_of(o, x, call.rank), dtype=dtype_of(o, x.dtype))
    return torch.empty_permuted(x.shape, call.order or [*range(x.dim())], dtype=dtype_of(o, x.dtype), device=x.device)


def _run(launch: Any, values: list[Any], empty: Callable[[], list[Tensor]], by_formula: Callable[[], Any]) -> Any:
    try:
        results = _native.run_on_tensors(launch, *values)
    except _native.Refused as refusal:
        fallbacks.note(fallbacks.for_status(refusal.args[0]))
        results, found = empty(), by_formula()
        found = [found] if isinstance(found, Tensor) else found
        for place, result in enumerate(results):  # the formula has no statistics
            result.copy_(found[place]) if place < len(found) else result.fill_(torch.nan)
    return [results] if isinstance(results, Tensor) else list(results)


def _run_forward(
    key: str, rank: int, order: Any, tensors: Any, scalars: Any, statistics: bool, fake: bool = False
) -> Any:
    op = OPS[key]
    call, inputs = Call.of(op, rank, tuple(order)), _unpacked(op, op.graph["inputs"], tensors, scalars)

    def empty() -> list[Tensor]:
        return [_empty(call, o, inputs[0]) for o in op.outputs + (op.statistics if statistics else ())]

    launch = call.training if statistics else call.plain
    return empty() if fake else _run(launch, inputs, empty, lambda: formula.forward(op, rank, *inputs))


def _is_filler(gradient: Tensor) -> bool:
    """A compiled graph gets zeros for an output that the loss does not use. Looking would make a GPU wait."""
    return gradient.is_cpu and gradient.numel() > 0 and not gradient.as_strided((), ()) and not gradient.any()


def _run_backward(key: str, rank: int, order: Any, tensors: Any, scalars: Any, *kind: Any, fake: bool = False) -> Any:
    call, (dtype, needs) = Call.of(OPS[key], rank, tuple(order)), kind
    plan = call.plan(dtype, tuple(needs))
    values = _unpacked(call.op, plan.names, tensors, scalars)
    if not fake and len(call.op.outputs) > 1 and not call.op.statistics:
        for place in range(len(plan.names) - len(call.op.outputs), len(plan.names)):
            values[place] = None if values[place] is None or _is_filler(values[place]) else values[place]

    def empty() -> list[Tensor]:
        likes = [values[plan.shape_from if o.kind == "element" else plan.names.index(o.name)] for o in plan.results]
        return [
            _empty(call, o, t) if o.kind == "element" else t.new_empty(t.shape)
            for o, t in zip(plan.results, likes, strict=True)
        ]

    return empty() if fake else _run(plan.launch, values, empty, lambda: plan.by_formula(values))


def _with_autograd(key: str, rank: int, order: Any, tensors: Any, scalars: Any, statistics: bool) -> Any:
    if wants_gradient(tensors):
        op = OPS[key]
        results = apply(_Traced.of(op, rank, tuple(order)), *_unpacked(op, op.graph["inputs"], tensors, scalars))
        return [results] if isinstance(results, Tensor) else list(results)
    with below_autograd():
        is_real = type(tensors[0]) in PLAIN and is_eager()
        return (_run_forward if is_real else _forward)(key, rank, order, tensors, scalars, statistics)


def _register(name: str, kernel: Any, autograd: Any) -> None:
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd")
    torch.library.register_fake(f"normkiln::{name}", lambda *args: kernel(*args, fake=True), lib=LIBRARY)


_register("forward", _run_forward, _with_autograd)
_register("backward", _run_backward, torch.library.fallthrough_kernel)
