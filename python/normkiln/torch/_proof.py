"""Finds the kernel that computes what a module does, by running both on probe inputs.

The probes have random parameters in the place of the module's. The formula and its gradients are compared in f32, and
then the roundings and the layout in the call's own dtypes.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkiln.torch._direct import LAYER_NORM, RMS_NORM, Kernel, Norm, Refused, Views
from normkiln.torch._layouts import Layout, order_of
from normkiln.torch._watch import Reach, Trace, Unproved, settings_of, stand_in, tensors_of

_MOST_COLUMNS = 1 << 20
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
_TOLERANCE, _GRADIENT_TOLERANCE = 4e-6, 1e-4  # in f32, of a row's size
_LEAST_SHARE_OF_SAME_BITS = 0.95


class Spelling(NamedTuple):
    kernel: Kernel
    prepare: Callable[[Tensor], Tensor] | None = None  # makes the kernel's weight from the module's
    note: str = ""


_GEMMA = Kernel("rms_norm_gemma", offset=1)

# Of those that fit equally well, the first is taken.
SPELLINGS = (
    Spelling(LAYER_NORM),
    Spelling(RMS_NORM),
    Spelling(Kernel("rms_norm_llama")),
    Spelling(_GEMMA),
    Spelling(Kernel("layer_norm_heads")),
    Spelling(Kernel("gated_rms_norm", gate="after")),
    Spelling(Kernel("gated_rms_norm_qwen", gate="after")),
    Spelling(Kernel("gated_rms_norm_mamba", gate="before")),
    Spelling(LAYER_NORM, lambda weight: weight + 1, "with 1 + weight"),
    Spelling(RMS_NORM, lambda weight: weight + 1, "with 1 + weight"),
    Spelling(Kernel("rms_norm_llama"), lambda weight: weight + 1, "with 1 + weight"),
    # For a weight that differs by head and is rounded once. With a 16-bit weight, that subtraction is all but exact.
    Spelling(_GEMMA, lambda weight: weight.float() - 1, "with weight - 1"),
)


class Call(NamedTuple):
    """All that a proof depends on, beside the module."""

    shape: tuple[int | None, ...]  # None for the sizes that may change
    dtype: torch.dtype
    layout: Layout | None = None
    second: tuple[Any, ...] = ()  # a second argument, if there is one: None, or its dtype and layout
    autocast: torch.dtype | None = None


class Plan(NamedTuple):
    norm: Norm
    spelling: Spelling
    weight: str | None  # the names of the module's tensors
    bias: str | None
    geometry: str
    is_torchs: bool = False  # the module only calls torch's LayerNorm, perhaps between two permutations
    copies_inputs: bool = False  # the module's backward does not read them, so its caller may overwrite them

    def run(self, wants_gradient: bool, x: Tensor, gate: Any, weight: Any, bias: Any) -> Any:
        prepare = self.spelling.prepare
        if wants_gradient and self.copies_inputs:
            x, gate = x.clone(), None if gate is None else gate.clone()
        return self.norm.run(x, gate, weight if prepare is None else prepare(weight), bias, wants_gradient)

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.norm.kernel.name, self.spelling.note, self.geometry]))


def _whole_numbers(module: nn.Module) -> list[tuple[int, ...]]:
    values = [(value,) if isinstance(value, numbers.Integral) else value for value in settings_of(module).values()]
    lists = [
        tuple(map(int, v))
        for v in values
        if isinstance(v, (tuple, list)) and v and all(isinstance(n, numbers.Integral) for n in v)
    ]
    return [sizes for sizes in dict.fromkeys(lists) if min(sizes) > 0 and 1 < math.prod(sizes) <= _MOST_COLUMNS]


def _geometries(module: nn.Module, call: Call, columns: list[Tensor]) -> Iterator[tuple[str, int, Views | None]]:
    """The ways in which the sizes that are known could make rows. Each has a name, a rank and views."""
    known = list(itertools.takewhile(lambda size: size is not None, reversed(call.shape)))
    for rank in range(len(known), 0, -1):
        yield "for each head" if any(column.dim() > rank for column in columns) else "", rank, None
    if any(column.dim() > 1 and column.numel() == call.shape[-1] for column in columns):
        yield "", 1, Views(lambda x: x, torch.flatten)
    if len(call.shape) > 2 and call.shape[1] is not None and not known:
        order, is_flat = (0, *range(2, len(call.shape)), 1), all(column.dim() == 1 for column in columns)
        yield "channels-first", 1, Views(lambda x: x.permute(order), (lambda t: t) if is_flat else torch.flatten)
    for number, *more in _whole_numbers(module):
        if known and not more and known[0] is not None and known[0] % number == 0 and number < known[0]:
            for split in (-1, number), (number, -1):
                yield "in groups", 1, Views(*[lambda t, split=split: t.unflatten(-1, split)] * 2)


def guess_shapes(module: nn.Module) -> list[tuple[int | None, ...]]:
    """Shapes of x that the module may take."""
    columns = [tuple(t.shape) for t in tensors_of(module).values() if t is not None and t.numel() > 1]
    if any(math.prod(sizes) > _MOST_COLUMNS for sizes in columns):
        return []
    shapes: list[tuple[int | None, ...]] = []
    for sizes in columns or [*_whole_numbers(module), (64,)]:
        if sizes[-1] > 1:
            shapes += [(None, None, *sizes[next(d for d, size in enumerate(sizes) if size > 1) :])]
        if max(sizes) == math.prod(sizes):
            shapes += [(None, max(sizes), *[None] * pixels) for pixels in (2, 1, 3)] + [(None, None, None, max(sizes))]
    return list(dict.fromkeys(shapes))


def _error(got: Tensor, wanted: Tensor) -> float:
    """The largest along the first dimension, as a share of the size there. NaN counts as infinite."""
    got, wanted = (t.detach().double().reshape(len(t) if t.dim() > 1 else 1, -1) for t in (got, wanted))
    return float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).nan_to_num(math.inf).max())


class _Probe:
    def __init__(self, module: nn.Module, call: Call) -> None:
        self.module, self.call, self.generator = module, call, torch.Generator().manual_seed(0)
        fixed = math.prod(size for size in call.shape if size is not None)
        if fixed > _MOST_COLUMNS or call.shape.count(None) > 4:
            raise Unproved("its input is too large for a probe", Reach.RAISED)
        self.free = [prime for prime in _PRIMES if fixed % prime != 0][: call.shape.count(None)]
        sizes = iter(self.free)
        self.shape = [next(sizes) if size is None else size for size in call.shape]
        self.own = {name: t for name, t in tensors_of(module).items() if t is not None}
        self.absent = dict.fromkeys(tensors_of(module))

    def random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def watch(self, in_f32: bool) -> tuple[Trace, list[str]]:
        """Also gives the tensors that the module uses. These take no memory, since most modules are no norms."""
        call, trace = self.call, Trace()

        def one(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
            is_widened = in_f32 and dtype.is_floating_point
            return torch.ones((), dtype=torch.float32 if is_widened else dtype, device="cpu").expand(shape)

        tensors = {name: one(t.dtype, t.shape) for name, t in self.own.items()}
        inputs = [
            one(call.dtype, self.shape),
            *(one(call.second[0], self.shape) if s else None for s in call.second[:1]),
        ]
        try:
            stand_in(self.module, self.absent | tensors)(*inputs, trace=trace, free=self.free)
        except Unproved as why:
            why.reach = max(why.reach, Reach.RAISED_IN_NORM) if trace.normalises else min(why.reach, Reach.NO_NORM)
            raise
        return trace, [name for name, tensor in tensors.items() if id(tensor) in trace.used]

    def inputs(self, scales: Sequence[float], dtypes: bool) -> tuple[list[Any], dict[str, Tensor]]:
        """Rows of several sizes with a mean, in the call's dtypes or in f32."""
        call = self.call
        samples = self.shape[0] if call.shape[0] is None else 1
        scale = torch.tensor([scales[i % len(scales)] for i in range(samples)], dtype=torch.float32, device="cpu")
        x = (self.random(self.shape) + 0.4) * scale.view(-1, *[1] * (len(self.shape) - 1))
        inputs = [x.to(call.dtype) if dtypes else x]
        for second in call.second[:1]:
            inputs.append(second and self.random(self.shape).to(second if dtypes else torch.float32))
        columns = {name: self.random(t.shape) / 2 + 0.3 for name, t in self.own.items()}
        return inputs, {name: t.to(self.own[name].dtype) if dtypes else t for name, t in columns.items()}

    def original(self, inputs: list[Any], tensors: Mapping[str, Tensor]) -> Any:
        return stand_in(self.module, self.absent | dict(tensors))(*inputs, trace=Trace(), free=self.free)


def _ours(plan: Plan, inputs: list[Any], tensors: Mapping[Any, Tensor]) -> Any:
    x, gate, *_ = *inputs, None
    try:
        return plan.run(x.requires_grad, x, gate, tensors.get(plan.weight), tensors.get(plan.bias))
    except (Refused, RuntimeError):  # the latter from a view that these shapes do not have
        return None


def _epsilons(trace: Trace) -> list[float]:
    return [float(number) for number in dict.fromkeys(trace.added) if number not in (0, 1)] or [1.0, 0.0]


def _candidates(probe: _Probe, trace: Trace, used: list[str]) -> Iterator[Plan]:
    is_gated = bool(probe.call.second and probe.call.second[0])
    roles = dict.fromkeys(itertools.permutations([*used, None, None][:2]))
    geometries = list(_geometries(probe.module, probe.call, [probe.own[name] for name in used]))
    for spelling, (name, rank, views), (weight, bias), eps in itertools.product(
        SPELLINGS, geometries, roles, _epsilons(trace)
    ):
        kernel = spelling.kernel
        if bool(kernel.gate) == is_gated and (kernel.centres or not bias) and (weight or not spelling.prepare):
            yield Plan(Norm(kernel, rank, eps, None, views), spelling, weight, bias, name)


def _has_backward_in_python(root: Any) -> bool:
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


def _saves_inputs(probe: _Probe, inputs: list[Any], tensors: Mapping[str, Tensor]) -> bool:
    saved: list[Tensor] = []
    inputs = [None if t is None else t.detach().requires_grad_() for t in inputs]
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: _):
        probe.original(inputs, tensors)
    return all(any(t.untyped_storage() is s.untyped_storage() for s in saved) for t in inputs if t is not None)


def _same_formula(probe: _Probe) -> list[Plan]:
    trace, used = probe.watch(in_f32=True)
    if not trace.normalises:
        raise Unproved("it measures no deviation of its input", Reach.NO_NORM)
    if len(used) > 2:
        raise Unproved("it uses more tensors than a weight and a bias")
    eps = abs(_epsilons(trace)[0]) or 1.0
    inputs, tensors = probe.inputs([1, math.sqrt(eps), 100], dtypes=False)
    with torch.no_grad():
        wanted = probe.original(inputs, tensors)
        fitting = [
            plan
            for plan in _candidates(probe, trace, used)
            if (got := _ours(plan, inputs, tensors)) is not None
            and got.shape == wanted.shape
            and _error(got, wanted) <= _TOLERANCE
        ]
    if not fitting:
        raise Unproved("no kernel computes its formula", Reach.NO_KERNEL)

    sources = [t.requires_grad_() for t in (*inputs, *map(tensors.get, used)) if t is not None]
    dy, y = probe.random(wanted.shape), probe.original(inputs, tensors)
    if not y.requires_grad or _error(y, wanted) > _TOLERANCE or _has_backward_in_python(y.grad_fn):
        raise Unproved("its gradients are not those of its formula")
    ours = torch.autograd.grad(_ours(fitting[0], inputs, tensors), sources, dy)
    for got, gradient in zip(ours, torch.autograd.grad(y, sources, dy, materialize_grads=True), strict=True):
        if _error(got.flatten(), gradient.flatten()) > _GRADIENT_TOLERANCE:
            raise Unproved("its gradients are not those of its formula")
    return fitting


def _same_rounding(probe: _Probe, plans: list[Plan]) -> Plan:
    """Takes the plan that gives the same bits. For a module that rounds more often than any, the most accurate."""
    call, trace = probe.call, probe.watch(in_f32=False)[0]
    if _epsilons(trace) != _epsilons(probe.watch(in_f32=True)[0]):  # as where it is the dtype's epsilon
        for plan in plans:
            plan.norm.eps = _epsilons(trace)[0]
    inputs, tensors = probe.inputs([1, 0.25, 4], dtypes=True)
    wanted = probe.original(inputs, tensors)
    results = [(plan, got) for plan in plans if (got := _ours(plan, inputs, tensors)) is not None]
    if not results or wanted.dtype != call.dtype or wanted.shape != inputs[0].shape:
        raise Unproved(f"no kernel gives its result for {call.dtype} and the dtypes of its parameters")
    epsilon = torch.finfo(call.dtype).eps
    plan, got = results[0]
    if call.dtype.itemsize == 2:
        shares = [float((got == wanted).float().mean()) for _, got in results]
        if max(shares) >= _LEAST_SHARE_OF_SAME_BITS:
            plan, got = results[next(i for i, share in enumerate(shares) if share > max(shares) - 0.01)]
    tolerance = (2 if call.dtype.itemsize == 2 else 40) * epsilon
    if _error(got, wanted) > tolerance:
        raise Unproved(f"in {call.dtype}, it is further from every kernel than rounding explains")

    layouts = call.layout, *call.second[1:]
    inputs = [t if layout is None else layout.like(t) for t, layout in zip(inputs, layouts, strict=False)]
    if call.layout is not None:  # which may have cut sizes to 1
        inputs[1:] = [t if t is None else t[tuple(map(slice, inputs[0].shape))] for t in inputs[1:]]
    wanted = probe.original(inputs, tensors)
    plan.norm.order = order_of(wanted)
    got = _ours(plan, inputs, tensors)
    if got is None or got.shape != wanted.shape or _error(got, wanted) > tolerance:
        raise Unproved("its result depends on the layout of its input")
    plan.norm.keeps_statistics &= call.dtype.itemsize > 2  # torch keeps them in 16 bits, so ours would take more memory
    is_torchs = [name for name in trace.operators if name != "permute"] == ["native_layer_norm"]
    return plan._replace(is_torchs=is_torchs, copies_inputs=not _saves_inputs(probe, inputs, tensors))


def prove(module: nn.Module, call: Call) -> Plan:
    """Needs a thread of its own. Raises Unproved."""
    probe = _Probe(module, call)
    plans = _same_formula(probe)
    with torch.no_grad(), torch.autocast("cpu", call.autocast, enabled=call.autocast is not None):
        return _same_rounding(probe, plans)
