"""Runs an op's kernels, with autograd. What does not change from call to call is worked out once."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln._entry import Entry, Operand
from normkiln.torch._call import checkpoints, fallbacks, formula
from normkiln.torch._call.no_backward import refuse
from normkiln.torch._call.op import Op
from normkiln.torch._internals import innermost_hooks, is_eager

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


def _names(operands: Sequence[Operand]) -> list[str]:
    return [o.name for o in operands]


def _picker(names: Sequence[str], among: Sequence[str]) -> Any:
    """Gives the items of those names as a sequence, at a fraction of the cost of a loop."""
    places = [among.index(name) for name in names]
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Call:
    """An op over some last dimensions. `order` is that of its element outputs and their gradients."""

    def __init__(self, op: Op, rank: int, order: Order) -> None:
        self.op, self.rank, self.order = op, rank, order
        inputs, outputs, statistics = map(_names, (op.inputs, op.outputs, op.statistics))
        self.plain, self.training = (self.launch(op.forward, inputs, outputs + more) for more in ([], statistics))
        self._backwards: dict[Any, Backward] = {}
        self._with_out: dict[tuple[bool, ...], Any] = {}

    @classmethod
    def of(cls, op: Op, rank: int, order: Order = ()) -> "Call":
        call: Call = op.calls.get((cls, rank, order)) or op.calls.setdefault((cls, rank, order), cls(op, rank, order))
        return call

    def launch(self, entry: Entry, given: Sequence[str], wanted: Sequence[str]) -> Any:
        """For _native.run_on_tensors()."""
        place = _names(entry.inputs + entry.outputs).index
        return entry.number, self.rank, bytes(map(place, given)), bytes(map(place, wanted)), bytes(self.order)

    def __call__(self, inputs: Sequence[Any], trains: bool) -> Any:
        """Gives the one output, or a tuple. Raises Refused."""
        return apply(self, *inputs) if trains else _native.run_on_tensors(self.plain, *inputs)

    def into(self, inputs: Sequence[Any], out: Sequence[Any]) -> list[Tensor]:
        """Writes the outputs that are not None, and allocates the others. Raises Refused."""
        wanted, outputs = tuple([own is None for own in out]), _names(self.op.outputs)
        if wanted not in self._with_out:
            given = _names(self.op.inputs) + outputs
            self._with_out[wanted] = self.launch(self.op.forward, given, [*itertools.compress(outputs, wanted)])
        made = _native.run_on_tensors(self._with_out[wanted], *inputs, *out)
        torch.autograd.graph.increment_version([own for own in out if own is not None])
        new = iter(made if type(made) is tuple else [made])
        return [next(new) if own is None else own for own in out]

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
            return fallbacks.note(fallbacks.for_status(refusal.args[0]))

    def plan(self, dtype: torch.dtype, needs: tuple[bool, ...]) -> "Backward":
        key = dtype, needs
        return self._backwards.get(key) or self._backwards.setdefault(key, Backward(self, dtype, needs))


class Backward:
    """The backward of a call, for a dtype and for the arguments of `apply` that need a gradient.

    Its values have `names`: the saved tensors, stand-ins for the shapes of others, the scalars, and the gradients that
    arrive.
    """

    def __init__(self, call: Call, dtype: torch.dtype, needs: tuple[bool, ...]) -> None:
        self.call, self.dtype, self.needs, op = call, dtype, needs, call.op
        forward, sources = _names(op.inputs + op.outputs + op.statistics), op.sources()
        # As in torch, an input that no output depends on gets no gradient.
        wanted = {o.name for o in itertools.compress(op.inputs, needs[1:])} & set().union(*sources)
        self.constants = [place for place, names in enumerate(sources) if not names & wanted]
        givers = {name: giver for name, giver in op.givers(dtype).items() if name in wanted}
        self.results: list[Operand] = list(dict.fromkeys(givers.values()))
        answers = [givers[o.name].name if o.name in wanted else "" for o in op.inputs]
        self.answers = _picker(["", *answers], [*_names(self.results), ""])

        read = [o for o in op.read_by_backward(dtype) if o.name in forward]
        likes = [o for o in self.results if (o.kind != "element" or op.lacks_backward) and o.name not in _names(read)]
        if not any(o.tells_dtype for o in read + likes):  # the kernel takes the op's dtype and all shapes from tensors
            likes.append(op.inputs[0])
        scalars = [o.name for o in op.inputs if o.kind == "scalar"]
        self.saved = _picker([op.in_place_of.get(o.name, o.name) for o in read], forward)
        self.likes, self.scalars = _picker(_names(likes), forward), _picker(scalars, forward)
        self.names = _names(read + likes) + scalars + [op.gradient_of(o) for o in op.outputs]
        self.shape_from = next(place for place, o in enumerate(read + likes) if o.tells_dtype)
        if op.backward is not None:  # a column or a row lends its shape to its gradient
            own = _names(op.backward.inputs)
            lenders = [o for o in self.results if o.kind != "element" and o.name in own]
            given = [name if name in own else op.gradient_of(op.operands[name]) for name in self.names]
            self.lenders = _picker(_names(lenders), self.names)
            given += map(op.gradient_of, lenders)
            self.launch = call.launch(op.backward, given, [*map(op.gradient_of, self.results)])

    def by_formula(self, values: Sequence[Any]) -> list[Tensor]:
        op, known = self.call.op, dict(zip(self.names, values, strict=False))
        if op.lacks_backward and type(self.call) is Call:
            raise RuntimeError(op.lacks_backward)
        if op.lacks_backward:
            zero: Any = sum(refuse(g, op.lacks_backward) for g in values[-len(op.outputs) :] if g is not None)
            return [zero.to(known[o.name].dtype).expand_as(known[o.name]) for o in self.results]
        known |= {own: known[name] for name, own in op.in_place_of.items() if name in known}
        return formula.backward(op, self.call.rank, values[self.shape_from].detach(), known, self.results)


def _stand_in(tensor: Tensor) -> Tensor:
    is_parameter = type(tensor) is torch.nn.Parameter
    return tensor if is_parameter else tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> Any:
        results, plan = call.forward(inputs), call.plan(inputs[0].dtype, ctx.needs_input_grad)
        outputs = results if type(results) is tuple else (results,)
        saved = plan.saved(inputs + outputs)
        if is_sealed := innermost_hooks(False) is not None and checkpoints.is_active():
            saved += (checkpoints.seal(),)
        ctx.save_for_backward(*saved)
        ctx.state = plan, is_sealed, (*map(_stand_in, plan.likes(inputs)), *plan.scalars(inputs))
        if plan.constants:
            ctx.mark_non_differentiable(*[outputs[i] for i in plan.constants])
        ctx.set_materialize_grads(False)
        count = len(call.op.outputs)
        return outputs[0] if count == 1 else outputs[:count]

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Any:
        plan, is_sealed, others = ctx.state
        if not plan.results or (arriving[-1] is None and all([g is None for g in arriving])):
            return (None,) * len(plan.needs)
        values = [*ctx.saved_tensors]
        if is_sealed:
            checkpoints.check_seal(values.pop())
        values += *others, *arriving
        gradients = None
        if torch.is_grad_enabled():
            fallbacks.note(fallbacks.TRACED)
        elif plan.call.op.backward is not None:
            gradients = plan.call.backward(plan, [*values, *plan.lenders(values)], arriving)
        gradients = plan.by_formula(values) if gradients is None else gradients
        gradients = (gradients, None) if type(gradients) is Tensor else (*gradients, None)
        return plan.answers(gradients)


# Without the wrapper for torch.func, under which no call comes here.
apply: Callable[..., Any] = super(torch.autograd.Function, _Autograd).apply
