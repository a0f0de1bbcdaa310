"""Finds the kernel that computes what a module does, by running both on probe inputs on the call's device.

The probes have random parameters in the place of the module's. The formula and its gradients are compared in f32, and
then the roundings and the layout in the call's own dtypes, under its autocast.
"""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkiln import _native
from normkiln.torch._call.fallbacks import NO_KERNEL, for_status
from normkiln.torch._layouts import Layout, order_of
from normkiln.torch._patch.code import Reach, Unproved
from normkiln.torch._patch.plan import SPELLINGS, Plan, Rows
from normkiln.torch._patch.reads import Reads
from normkiln.torch._patch.watch import Trace, run_twin

MOST_COLUMNS = 1 << 20
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
_TOLERANCE, _GRADIENT_TOLERANCE = 4e-6, 1e-4  # in f32, of a row's size
_LEAST_SHARE_OF_SAME_VALUES = 0.95


class Kind(NamedTuple):
    """All of a call that a proof depends on."""

    shape: tuple[int | None, ...]  # None for the sizes that may change
    dtype: torch.dtype
    device: torch.device
    layout: Layout | None = None
    second: tuple[Any, ...] = ()  # a second argument, if there is one: None, or its dtype and layout
    autocast: torch.dtype | None = None


def whole_numbers(reads: Reads) -> list[tuple[int, ...]]:
    """The module's settings that could be sizes."""
    values = [
        value if isinstance(value, (tuple, list)) else (value,)
        for holder, _, value, _ in reads.guards
        if holder is None
    ]
    lists = [tuple(map(int, v)) for v in values if v and all(isinstance(n, numbers.Integral) for n in v)]
    return [sizes for sizes in dict.fromkeys(lists) if min(sizes) > 0 and 1 < math.prod(sizes) <= MOST_COLUMNS]


def _ways_to_make_rows(reads: Reads, shape: Sequence[int | None], columns: list[Tensor]) -> Iterator[Rows]:
    known = list(itertools.takewhile(lambda size: size is not None, reversed(shape)))
    for rank in range(len(known), 0, -1):
        yield Rows("for each head" if any(column.dim() > rank for column in columns) else "", rank)
    if any(column.dim() > 1 and column.numel() == shape[-1] for column in columns):
        yield Rows("", 1, lambda x: x, torch.flatten)
    if len(shape) > 2 and shape[1] is not None and not known:
        yield Rows("channels-first", 1, lambda x: x.movedim(1, -1), torch.flatten, lambda y: y.movedim(-1, 1))
    for number, *more in whole_numbers(reads):
        if known and not more and known[0] is not None and known[0] % number == 0 and number < known[0]:
            for split in (-1, number), (number, -1):
                yield Rows(
                    "in groups", 1, *[lambda t, split=split: t.unflatten(-1, split)] * 2, lambda y: y.flatten(-2)
                )  # type: ignore[call-arg]


def _error(got: Tensor, wanted: Tensor) -> float:
    """The largest along the first dimension, as a share of the size there. NaN counts as infinite."""
    got, wanted = (t.detach().double().reshape(len(t) if t.dim() > 1 else 1, -1) for t in (got, wanted))
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(math.inf).max())


def _epsilon(trace: Trace) -> list[float]:
    return [number for number in trace.added if number not in (0, 1)] or [1.0, 0.0]


class _Probe:
    def __init__(self, module: nn.Module, reads: Reads, kind: Kind) -> None:
        self.module, self.reads, self.kind, self.generator = module, reads, kind, torch.Generator().manual_seed(0)
        fixed = math.prod(size for size in kind.shape if size is not None)
        if fixed > MOST_COLUMNS or kind.shape.count(None) > 4:
            raise Unproved("its input is too large for a probe", Reach.RAISED)
        self.free = [prime for prime in _PRIMES if fixed % prime != 0][: kind.shape.count(None)]
        sizes = iter(self.free)
        self.shape = [next(sizes) if size is None else size for size in kind.shape]
        self.own = {name: getattr(module, name) for name in reads.tensors}
        self.why_no_kernel = "no kernel computes its formula"

    def random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.kind.device)

    def original(self, inputs: list[Any], tensors: Mapping[str, Tensor], trace: Trace | None = None) -> Tensor:
        return run_twin(self.module, tensors, inputs, trace or Trace(self.free, inputs[0].dtype == torch.float64))

    def ours(self, plan: Plan, inputs: list[Any], tensors: Mapping[Any, Tensor]) -> Any:
        try:
            return plan.run(*[*inputs, None][:2], tensors.get(plan.weight), tensors.get(plan.bias))
        except RuntimeError as error:  # also from a view that these shapes do not have
            if isinstance(error, _native.Refused) and plan.spelling.op.statistics:
                self.why_no_kernel = NO_KERNEL if for_status(error.args[0]) == NO_KERNEL else self.why_no_kernel
            return None

    def watch(self, in_f32: bool) -> tuple[Trace, list[str]]:
        """Also gives the tensors that the module uses. These take no memory, since most modules are no norms."""
        kind, trace = self.kind, Trace(self.free, not in_f32 and self.kind.dtype == torch.float64)

        def one(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
            is_widened = in_f32 and dtype.is_floating_point
            return torch.ones((), dtype=torch.float32 if is_widened else dtype, device=kind.device).expand(shape)

        tensors = {name: one(t.dtype, t.shape) for name, t in self.own.items()}
        try:
            self.original(
                [dtype and one(dtype, self.shape) for dtype in (kind.dtype, *kind.second[:1])], tensors, trace
            )
        except Unproved as why:
            why.reach = max(why.reach, Reach.RAISED_IN_NORM) if trace.normalises else min(why.reach, Reach.NO_NORM)
            raise
        if not trace.normalises:
            raise Unproved("it measures no deviation of its input", Reach.NO_NORM)
        if trace.has_room_to_hide(is_gated=any(kind.second)):
            raise Unproved("no kernel computes its formula", Reach.NO_KERNEL)
        return trace, [name for name, tensor in tensors.items() if id(tensor) in trace.used]

    def inputs(self, scales: Sequence[float], in_f32: bool) -> tuple[list[Any], dict[str, Tensor]]:
        """Rows of several sizes with a mean."""
        kind, x = self.kind, self.random(self.shape) + 0.4
        scale = x.new_tensor([scales[i % len(scales)] for i in range(len(x) if kind.shape[0] is None else 1)])
        inputs = [(x * scale.view(-1, *[1] * (x.dim() - 1))).to(x.dtype if in_f32 else kind.dtype)]
        inputs += [dtype and self.random(self.shape).to(x.dtype if in_f32 else dtype) for dtype in kind.second[:1]]
        return inputs, {
            name: (self.random(t.shape) / 2 + 0.3).to(x.dtype if in_f32 else t.dtype) for name, t in self.own.items()
        }

    def candidates(self, trace: Trace, used: list[str]) -> Iterator[Plan]:
        roles = dict.fromkeys(itertools.permutations([*used, None, None][:2]))
        ways = list(_ways_to_make_rows(self.reads, self.kind.shape, [self.own[name] for name in used]))
        for spelling, rows, (weight, bias), eps in itertools.product(SPELLINGS, ways, roles, _epsilon(trace)):
            takes = spelling.op.graph["inputs"] if spelling.op else None
            fits = takes and ("gate" in takes) == any(self.kind.second) and ("bias" in takes or not bias)
            if fits and (weight or not spelling.prepare):
                yield Plan(spelling, rows, weight, bias, eps)

    def same_formula(self) -> list[Plan]:
        trace, used = self.watch(in_f32=True)
        if len(used) > 2:
            raise Unproved("it uses more tensors than a weight and a bias")
        inputs, tensors = self.inputs([1, math.sqrt(abs(_epsilon(trace)[0])), 1e5], in_f32=True)
        wanted = self.original(inputs, tensors)
        results = [(plan, self.ours(plan, inputs, tensors)) for plan in self.candidates(trace, used)]
        fitting = [
            plan for plan, y in results if y is not None and y.shape == wanted.shape and _error(y, wanted) <= _TOLERANCE
        ]
        if not fitting:
            raise Unproved(self.why_no_kernel, Reach.NO_KERNEL)
        sources = [t.requires_grad_() for t in (*inputs, *map(tensors.get, used)) if t is not None]
        dy = self.random(wanted.shape)
        ours = torch.autograd.grad(self.ours(fitting[0], inputs, tensors), sources, dy)
        theirs = torch.autograd.grad(self.original(inputs, tensors), sources, dy, materialize_grads=True)
        if any(_error(a.flatten(), b.flatten()) > _GRADIENT_TOLERANCE for a, b in zip(ours, theirs, strict=True)):
            raise Unproved("its gradients are not those of its formula")
        return fitting

    def saves_inputs(self, inputs: list[Any], tensors: dict[str, Tensor], need_gradients: bool) -> bool:
        saved: list[Tensor] = []
        inputs = [None if t is None else t.detach().requires_grad_(need_gradients) for t in inputs]
        tensors = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: _):
            self.original(inputs, tensors)
        return all(any(t.untyped_storage() is s.untyped_storage() for s in saved) for t in inputs if t is not None)

    def same_rounding(self, plans: list[Plan], in_f32: Trace) -> Plan:
        """Takes the plan that gives the same bits. For a module that rounds more often than any, the most accurate."""
        kind, trace = self.kind, self.watch(in_f32=False)[0]
        if (trace.arithmetic, trace.factors) != (in_f32.arithmetic, in_f32.factors):
            raise Unproved(f"its formula for {kind.dtype} is not that for f32")
        if _epsilon(trace) != _epsilon(in_f32):  # as where it is the dtype's epsilon
            plans = [plan._replace(eps=_epsilon(trace)[0]) for plan in plans]
        inputs, tensors = self.inputs([1, 0.25, 4], in_f32=False)
        wanted = self.original(inputs, tensors)
        if not wanted.is_floating_point() or wanted.itemsize < 2:
            raise Unproved(f"its result is {wanted.dtype}")
        mixed = [plan._replace(spelling=wide) for plan in plans if (wide := plan.spelling.to_f32) and wide.op]
        plans = [*plans, *(plan._replace(widens=wanted.dtype) for plan in plans), *mixed]
        results = [(plan, y) for plan in plans if (y := self.ours(plan, inputs, tensors)) is not None]
        results = [
            (plan, y)
            for plan, y in results
            if (y.dtype, y.shape, y.device) == (wanted.dtype, wanted.shape, wanted.device)
        ]
        if not results:
            raise Unproved(f"no kernel gives its result for {kind.dtype} and the dtypes of its parameters")
        shares = [float(torch.isclose(y, wanted, rtol=_TOLERANCE, atol=0).float().mean()) for _, y in results]
        narrowest = min(kind.dtype, wanted.dtype, key=lambda dtype: dtype.itemsize)
        best = max(shares) if narrowest.itemsize == 2 and max(shares) >= _LEAST_SHARE_OF_SAME_VALUES else 0
        plan, got = next(result for result, share in zip(results, shares, strict=True) if share > best - 0.01)
        tolerance = (2 if narrowest.itemsize == 2 else 40) * torch.finfo(narrowest).eps
        if _error(got, wanted) > tolerance:
            raise Unproved(f"in {kind.dtype}, it is further from every kernel than rounding explains")

        layouts = kind.layout, *kind.second[1:]
        inputs = [t if layout is None else layout.like(t) for t, layout in zip(inputs, layouts, strict=False)]
        inputs[1:] = [t if t is None else t[tuple(map(slice, inputs[0].shape))] for t in inputs[1:]]  # sizes cut to 1
        wanted = self.original(inputs, tensors)
        plan = plan._replace(order=order_of(plan.rows.seen(wanted)))
        got = self.ours(plan, inputs, tensors)
        if got is None or got.shape != wanted.shape or _error(got, wanted) > tolerance:
            raise Unproved("its result depends on the layout of its input")
        is_torchs = [name for name in trace.operators if name != "permute"] == ["native_layer_norm"]
        is_torchs &= (
            plan.rows.name in ("", "channels-first")
            and not plan.widens
            and (plan.rows.name != "") == ("permute" in trace.operators)
        )
        saves = [self.saves_inputs(inputs, tensors, need) for need in (True, False)]
        return plan._replace(is_torchs=is_torchs, copies_inputs=not saves[0], copies_constants=not saves[1])


def prove(module: nn.Module, reads: Reads, kind: Kind) -> Plan:
    """Needs a thread of its own. Raises Unproved."""
    probe = _Probe(module, reads, kind)
    plans, in_f32 = probe.same_formula(), probe.watch(in_f32=True)[0]
    with torch.autocast(kind.device.type, kind.autocast, enabled=kind.autocast is not None):
        return probe.same_rounding(plans, in_f32)
