"""Op files as functions on torch's tensors: the choice between kernel and formula, the operators, and autograd."""

import functools
import hashlib
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkiln import _native
from normkiln._entry import Entry, has_dtype
from normkiln._op_files import SHIPPED, Function, Library, OpFile, read_library
from normkiln.torch import _switch
from normkiln.torch._derivative import Derivative
from normkiln.torch._formula import FLOATS, I8, Formula, Rows, arguments, dtype_of
from normkiln.torch._library import KEYS, LIBRARY, PLAIN, are_plain, define, is_transformed
from normkiln.torch._no_backward import refuse

entries: dict[int, Entry] = {}  # those that have an operator, by number


def _dtypes(bits: int) -> frozenset[torch.dtype]:
    return frozenset(dtype for dtype, code in FLOATS.items() if has_dtype(bits, code))


def _define(op: OpFile, entry: Entry, suffix: str, leading: str) -> str:
    """Returns the new operator's name. Torch's caches outlive the process, so that tells all that they depend on."""
    digest = hashlib.sha256(repr((op.description, op.forward, op.backward)).encode()).hexdigest()[:10]
    name = f"op_{re.sub(r'[^A-Za-z0-9]+', '_', op.name)}_{suffix}_{digest}"
    tensors = ["Tensor?" if o.optional or entry is op.backward else "Tensor" for o in entry.inputs]
    inputs = [f"{'float' if o.kind == 'scalar' else tensors[i]} a{i}" for i, o in enumerate(entry.inputs)]
    define(name, f"({leading}, {', '.join(inputs)}) -> ({', '.join(['Tensor'] * len(entry.outputs))})")
    return name


def _kernel(op: OpFile, entry: Entry, fake: Callable[..., Any]) -> Any:
    """The operator that native/torch/op_file.h describes."""
    name = _define(op, entry, entry.pass_, "int entry, int normalized_rank, int wanted")
    for key in KEYS:
        _native.set_kernel(f"normkiln::{name}", key, True)
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"normkiln::{name}", fake, lib=LIBRARY)
    entries[entry.number] = entry
    return getattr(torch.ops.normkiln, name).default._op


def _one_or_all(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Kernels:
    """An op's operators, and what autograd has to know of them. A place is an index into inputs and then outputs."""

    def __init__(self, op: OpFile) -> None:
        self.formula = formula = Formula(op)
        self.number, self.backward_entry = op.forward.number, op.backward
        self.forward = _kernel(op, op.forward, self._fake_forward)
        # Dynamo refuses an autograd.Function that gets one tensor twice, but does not look inside an operator.
        name = _define(op, op.forward, "traced", "int normalized_rank")
        LIBRARY.impl(name, lambda rank, *inputs: self._traced(rank, inputs), "CompositeImplicitAutograd")
        self.traced = getattr(torch.ops.normkiln, name).default

        # By whether a gradient is wanted. Without a backward, the forward runs and the backward raises.
        on_cpu, on_cuda = (0, 0) if op.backward is None else (op.backward.on_cpu, op.backward.on_cuda)
        if formula.lacks_backward:
            on_cpu = on_cuda = -1
        self.on_cpu = _dtypes(op.forward.on_cpu), _dtypes(op.forward.on_cpu & on_cpu)
        self.on_cuda = _dtypes(op.forward.on_cuda), _dtypes(op.forward.on_cuda & on_cuda)

        inputs, outputs = formula.inputs, formula.outputs
        self.places = len(inputs) + len(outputs)
        self.scalars = [place for place, o in enumerate(inputs) if o.kind == "scalar"]
        self.tensors = [place for place, o in enumerate(inputs) if o.kind != "scalar"]
        self.arriving = sorted(range(len(outputs)), key=lambda i: outputs[i].kind == "row")  # as the backward has them
        self.sources = [
            0 if o.fixed_dtype == I8 else formula.sources[node]
            for o, node in zip(outputs, formula.results, strict=True)
        ]
        self.reaching = [place for place in self.tensors if any(sources >> place & 1 for sources in self.sources)]
        self.saved: dict[torch.dtype, list[int]] = {dtype: [] for dtype in FLOATS}
        if op.backward is not None:
            self.backward = _kernel(op, op.backward, self._fake_backward)
            names = [o.name for o in inputs]
            self.differentiated = [names.index(o.name[1:]) for o in op.backward.outputs]
            self.result_of = {place: i for i, place in enumerate(self.differentiated)}
            self.result_of |= {
                twin: self.result_of[place] for place, twin in _addends(formula) if place in self.result_of
            }
            self.telling = [i for i, o in enumerate(op.backward.inputs) if (o.kind, o.rule) == ("element", "op")]
            for dtype, code in FLOATS.items():
                read = enumerate(op.backward.inputs[: self.places])
                self.saved[dtype] = [place for place, o in read if o.kind != "scalar" and has_dtype(o.used_in, code)]

    def _traced(self, rank: int, inputs: tuple[Any, ...]) -> Any:
        if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in inputs):
            return _Autograd.apply((self, rank, True), *inputs)
        return self.forward(self.number, rank, -1, *inputs)

    def _fake_forward(self, _entry: int, rank: int, _wanted: int, *inputs: Any) -> Any:
        self.formula.check(inputs, rank)
        x = inputs[0]
        shapes = {"element": x.shape, "row": x.shape[:-rank] + (1,) * rank}
        return _one_or_all([x.new_empty(shapes[o.kind], dtype=dtype_of(o, x.dtype)) for o in self.formula.outputs])

    def _fake_backward(self, _entry: int, _rank: int, wanted: int, *inputs: Any) -> Any:
        x = next(inputs[i] for i in self.telling if inputs[i] is not None)
        results: list[Tensor | None] = []
        for i, place in enumerate(self.differentiated):
            o, like = self.formula.inputs[place], inputs[place]
            if not wanted >> i & 1:
                results.append(None)
            elif o.kind == "element":
                results.append(x.new_empty(x.shape, dtype=dtype_of(o, x.dtype)))
            else:
                results.append(like.new_empty(like.shape))
        return _one_or_all(results)


def _addends(formula: Formula) -> list[tuple[int, int]]:
    """Pairs of element inputs of one dtype that are only ever added to each other, and so share one gradient."""
    uses = Counter([*formula.results, *(a for fn, args in formula.nodes for a in arguments(fn, args))])
    pairs = []
    for fn, args in formula.nodes:
        if fn == "add" and all(uses[a] == 1 and formula.nodes[a][0] == "input" for a in args):
            first, second = sorted(formula.nodes[a][1][0] for a in args)
            a, b = formula.inputs[first], formula.inputs[second]
            if a.kind == b.kind == "element" and a.fixed_dtype == b.fixed_dtype:
                pairs.append((first, second))
    return pairs


class _Autograd(torch.autograd.Function):
    """Its first argument has the kernels, normalized_rank, and whether torch.compile is tracing."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Kernels, int, bool], *inputs: Any) -> Any:
        op, rank, _ = call
        result = op.forward(op.number, rank, -1, *inputs)
        outputs = result if type(result) is tuple else (result,)
        x, needs, mask, wanted = inputs[0], ctx.needs_input_grad, 0, {}
        for place in op.reaching:  # as in torch, an input that no output depends on gets no gradient
            if needs[place + 1]:
                mask |= 1 << place
                wanted[place] = inputs[place].shape, inputs[place].dtype
        everything = inputs + outputs
        ctx.save_for_backward(*[everything[place] for place in op.saved[x.dtype]])
        ctx.state = call, x.shape, x.dtype, wanted, [inputs[place] for place in op.scalars]
        if constant := [outputs[i] for i, sources in enumerate(op.sources) if not sources & mask]:
            ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        (op, rank, traced), shape, dtype, wanted, scalars = ctx.state
        gradients: list[Any] = [None] * (len(op.formula.inputs) + 1)
        given = [g for g in arriving if g is not None]
        if not given:
            return tuple(gradients)
        if op.formula.lacks_backward:
            never = functools.reduce(operator.add, [refuse(g, op.formula.lacks_backward) for g in given])
            for place, (sizes, own) in wanted.items():
                gradients[place + 1] = never.to(own).expand(sizes)
            return tuple(gradients)

        known: list[Any] = [None] * op.places
        for place, value in zip(op.saved[dtype] + op.scalars, (*ctx.saved_tensors, *scalars), strict=True):
            known[place] = value
        if torch.is_grad_enabled() or not (traced or are_plain(given)):
            rows = Rows(torch.empty((), dtype=dtype, device=given[0].device).expand(shape), rank)
            for place, gradient in Derivative(op.formula, rows, known).gradients(arriving, wanted).items():
                gradients[place + 1] = gradient
            return tuple(gradients)

        # The kernel takes shapes and dtypes from tensors, so one that was not saved gets a stand-in of one element.
        known += [arriving[i] for i in op.arriving]
        mask = 0
        for place, (sizes, own) in wanted.items():
            mask |= 1 << op.result_of[place]
            if known[place] is None and op.formula.inputs[place].kind != "element":
                known[place] = given[0].new_empty_strided(sizes, [0] * len(sizes), dtype=own)
        for i in op.telling:
            if known[i] is not None:
                break
        else:
            known[0] = given[0].new_empty_strided(shape, [0] * len(shape), dtype=dtype)
        result = op.backward(op.backward_entry.number, rank, mask, *known)
        results = result if type(result) is tuple else (result,)
        for place in wanted:
            gradients[place + 1] = results[op.result_of[place]]
        return tuple(gradients)


_kernels_of = functools.cache(_Kernels)


class _Op(Function):
    def __init__(self, op: OpFile) -> None:
        super().__init__(op.name, op.about, op.forward.inputs, ["normalized_rank"])
        self._kernels = _kernels_of(op)

    def __call__(self, /, *inputs: Any, normalized_rank: int = 1, **named: Any) -> Any:
        op = self._kernels
        if named or len(inputs) != self._most_positional:
            inputs = self._bind(inputs, named)
        rank = normalized_rank if type(normalized_rank) is int else operator.index(normalized_rank)
        for place in op.scalars:
            if type(inputs[place]) is not float:
                inputs = (*inputs[:place], self._number(place, inputs[place]), *inputs[place + 1 :])
        plain, training = True, False
        for place in op.tensors:
            tensor = inputs[place]
            if type(tensor) in PLAIN:
                training = training or tensor.requires_grad
            elif tensor is not None or self._names[place] in self._required:
                if not isinstance(tensor, (Tensor, torch.fx.Proxy)):
                    raise TypeError(f"{self._names[place]} is a {type(tensor).__name__}; expected a tensor")
                plain = False

        x = inputs[0]
        if plain and not is_transformed():
            training = training and torch.is_grad_enabled()
            dtypes = op.on_cpu if x.is_cpu else op.on_cuda if x.is_cuda and "CUDA" in _switch.enabled_keys else None
            if dtypes is not None and x.dtype in dtypes[1 if training else 0]:
                if torch.compiler.is_dynamo_compiling():
                    return op.traced(rank, *inputs)
                try:
                    if training:
                        return _Autograd.apply((op, rank, False), *inputs)
                    return op.forward(op.number, rank, -1, *inputs)
                except RuntimeError as error:
                    refusal = error
                op.formula.check(inputs, rank)  # it knows torch's names for dtypes and devices
                raise refusal
        # Proxies have no shapes, and torch.jit.trace warns of each look at one.
        if torch._C._get_tracing_state() is None and not any([isinstance(a, torch.fx.Proxy) for a in inputs]):
            op.formula.check(inputs, rank)
        return _one_or_all(op.formula.run(inputs, rank))

    def _number(self, place: int, value: Any) -> Any:
        if isinstance(value, (torch.fx.Proxy, torch.SymFloat)):
            return value
        # A tensor would lose its gradient without a word.
        if isinstance(value, (Tensor, str)) or not (isinstance(value, int) or hasattr(value, "__float__")):
            raise TypeError(f"{self._names[place]} is a {type(value).__name__}; expected a number")
        return float(value)


def load(path: str | os.PathLike[str]) -> Library:
    """Returns the ops of a shared library that normkiln-gen wrote, as functions like those of normkiln.torch.ops.

    It reads the file as it is now. Functions from an earlier load keep their kernels.
    """
    return Library([_Op(op) for op in read_library(path)], load, os.path.abspath(path))


def _shipped() -> Library:
    return ops


ops: Library = Library([_Op(op) for op in SHIPPED], _shipped)
