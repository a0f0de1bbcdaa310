"""Runs an op's kernels, with autograd. What does not change from call to call is worked out once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln._entry import Entry, Operand
from normkiln.torch._call import checkpoints, fallbacks, formula
from normkiln.torch._call.no_backward import refuse
from normkiln.torch._call.op import CODES, Op, dtype_of
from normkiln.torch._internals import is_eager

Order = tuple[int, ...]  # the dimensions from the outermost in memory to the innermost. Empty: contiguous
PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_plain(tensor: Any) -> bool:
    """Whether its memory holds its values."""
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def wants_gradient(inputs: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in inputs:
            if getattr(value, "requires_grad", False):
                return True
    return False


class Call:
    """An op over some last dimensions. `order` is that of its element outputs and their gradients."""

    def __init__(self, op: Op, rank: int, order: Order) -> None:
        self.op, self.rank, self.order = op, rank, order
        inputs, outputs, statistics = ([o.name for o in side] for side in (op.inputs, op.outputs, op.statistics))
        self.plain, self.training = (self.launch(op.forward, inputs, outputs + more) for more in ([], statistics))
        self.backwards: dict[Any, Backward] = {}

    @classmethod
    def of(cls, op: Op, rank: int, order: Order = ()) -> "Call":
        call: Call = op.calls.get((cls, rank, order)) or op.calls.setdefault((cls, rank, order), cls(op, rank, order))
        return call

    def launch(self, entry: Entry, given: Sequence[str], wanted: Sequence[str]) -> tuple[int, int, bytes, bytes, bytes]:
        names = [o.name for o in entry.inputs + entry.outputs]
        return (
            entry.number,
            self.rank,
            bytes(map(names.index, given)),
            bytes(map(names.index, wanted)),
            bytes(self.order),
        )

    def __call__(self, inputs: Sequence[Any], trains: bool) -> Any:
        """Gives the one output, or a tuple. Raises Refused."""
        return apply(self, *inputs) if trains else _native.run_on_tensors(self.plain, *inputs)

    def forward(self, inputs: Sequence[Any]) -> Any:
        """With the statistics."""
        return _native.run_on_tensors(self.training, *inputs)

    def backward(self, plan: "Backward", values: Sequence[Any], arriving: Sequence[Any]) -> Any:
        """None where no kernel applies."""
        is_usual = is_eager()
        for gradient in arriving:
            is_usual = is_usual and (gradient is None or is_plain(gradient))
        if not is_usual:
            return fallbacks.note(fallbacks.UNUSUAL if is_eager() else fallbacks.TRACED)
        try:
            return _native.run_on_tensors(plan.launch, *values)
        except _native.Refused as refusal:
            return fallbacks.note_refusal(*refusal.args)

    def plan(self, dtype: torch.dtype, needs: tuple[bool, ...]) -> "Backward":
        return self.backwards.setdefault((dtype, needs), Backward(self, dtype, needs))


class Backward:
    """The backward of a call, for a dtype and for the inputs that need a gradient.

    Its values are the saved tensors, stand-ins for the shapes of others, the scalars, and the arriving gradients. A
    place is an index into the forward's inputs, outputs and statistics.
    """

    def __init__(self, call: Call, dtype: torch.dtype, needs: tuple[bool, ...]) -> None:
        op, sources = call.op, call.op.sources()
        self.call, self.dtype, self.needs = call, dtype, needs
        operands = op.inputs + op.outputs + op.statistics
        places = {o.name: place for place, o in enumerate(operands)}
        # As in torch, an input that no output depends on gets no gradient.
        wanted = [
            o for o, needed in zip(op.inputs, needs[1:], strict=True) if needed and any(o.name in s for s in sources)
        ]
        self.constants = [i for i, names in enumerate(sources) if not any(o.name in names for o in wanted)]
        read = (
            [o for o in op.backward.inputs if o.name in places and o.used_in >> CODES[dtype] - 1 & 1]
            if op.backward
            else []
        )
        tensors, scalars = (
            [o.name for o in read if o.kind != "scalar"],
            [o.name for o in op.inputs if o.kind == "scalar"],
        )
        # The kernel takes the op's dtype and all shapes from tensors.
        told = any(o.kind == "element" and o.rule == "op" for o in read)
        likes = [o.name for o in wanted if (o.kind != "element" or not op.backward) and o.name not in tensors]
        likes += [] if told or op.inputs[0].name in likes else [op.inputs[0].name]
        self.saved = [places[op.in_place_of.get(name, name)] for name in tensors]
        self.likes, self.scalars = [places[name] for name in likes], [places[name] for name in scalars]
        self.names = tensors + likes + scalars + [op.gradient_of(o) for o in op.outputs]
        self.shape_from = self.names.index(next(n for n in self.names if op.operands[n][1:3] == ("element", "op")))
        self.results: list[Operand] = wanted
        if op.backward is not None:  # element inputs that are only added to each other share one gradient
            nodes = op.backward_graph(dtype)["results"]
            first: dict[Any, Operand] = {}
            twins = {
                o: first.setdefault((*nodes[op.gradient_of(o)], dtype_of(o, dtype), o.kind == "element" or o), o)
                for o in op.inputs
                if op.gradient_of(o) in nodes
            }
            wanted, self.results = wanted, list(dict.fromkeys(twins[o] for o in wanted))
            own = [o.name for o in op.backward.inputs]
            given = [name if name in own else op.gradient_of(op.operands[name]) for name in self.names]
            lenders = [o for o in self.results if o.kind != "element" and o.name in own]
            self.lenders = [self.names.index(o.name) for o in lenders]
            given += [op.gradient_of(o) for o in lenders]
            self.launch = call.launch(op.backward, given, [op.gradient_of(o) for o in self.results])
        self.answers = [-1] + [
            self.results.index(twins[o] if op.backward else o) if o in wanted else -1 for o in op.inputs
        ]

    def by_formula(self, values: Sequence[Any]) -> list[Tensor]:
        op, known = self.call.op, dict(zip(self.names, values, strict=False))
        if op.lacks_backward and type(self.call) is Call:
            raise RuntimeError(op.lacks_backward)
        if op.lacks_backward:
            zero = sum(refuse(g, op.lacks_backward) for g in values[-len(op.outputs) :] if g is not None)
            return [
                (zero * torch.ones_like(known[o.name], dtype=torch.float32)).to(known[o.name].dtype)
                for o in self.results
            ]
        known |= {own: known[name] for name, own in op.in_place_of.items() if name in known}
        return formula.backward(op, self.call.rank, values[self.shape_from].detach(), known, self.results)


def _stand_in(tensor: Tensor) -> Tensor:
    is_parameter = type(tensor) is torch.nn.Parameter
    return tensor if is_parameter else tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        results, key = call.forward(inputs), (inputs[0].dtype, ctx.needs_input_grad)
        plan = call.backwards.get(key) or call.plan(*key)
        outputs = results if type(results) is tuple else (results,)
        everything = inputs + outputs
        saved, is_sealed = [everything[place] for place in plan.saved], checkpoints.is_active()
        ctx.save_for_backward(*saved, *[checkpoints.seal()] if is_sealed else ())
        others = [_stand_in(inputs[place]) for place in plan.likes] if plan.likes else []
        ctx.state = plan, is_sealed, others + [inputs[place] for place in plan.scalars]
        if plan.constants:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constants])
        ctx.set_materialize_grads(False)
        count = len(call.op.outputs)
        return outputs[0] if count == 1 else outputs[:count]

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        plan, is_sealed, others = ctx.state
        if not plan.results or (arriving[-1] is None and all([g is None for g in arriving])):
            return (None,) * len(plan.answers)
        values = [*ctx.saved_tensors]
        if is_sealed:
            checkpoints.check_seal(values.pop())
        values += *others, *arriving
        gradients = None
        if plan.call.op.backward is not None:
            if torch.is_grad_enabled():
                fallbacks.note(fallbacks.TRACED)
            else:
                gradients = plan.call.backward(plan, values + [values[i] for i in plan.lenders], arriving)
        gradients = plan.by_formula(values) if gradients is None else gradients
        gradients = (gradients, None) if isinstance(gradients, Tensor) else (*gradients, None)
        return tuple([gradients[i] for i in plan.answers])


# Without the wrapper for torch.func, under which no call comes here.
apply: Callable[..., Any] = super(torch.autograd.Function, _Autograd).apply  # type: ignore[attr-defined]
