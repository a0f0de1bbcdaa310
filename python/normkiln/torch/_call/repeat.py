"""Describes a module's call to the native module, which then checks and makes the next one like it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkiln import _native
from normkiln.torch._call import switch
from normkiln.torch._call.autograd import Call, apply
from normkiln.torch._internals import UNWATCHED, TensorGuards, autocast_of, is_eager

Place = tuple[Any, Any]  # _native.holds() explains both
Guard = tuple[Any, Any, Any, type | None]
Step = tuple[Any, tuple[Place, ...]]  # a function, and the places of its arguments


class Memo(tuple[Any, ...]):
    def __reduce__(self) -> tuple[Any, ...]:  # a copy of the module starts anew
        return type(None), ()


def step_of(call: Call, trains: bool, places: Sequence[Place]) -> Step:
    return (apply, ((call, None), *places)) if trains else (_native.run_on_tensors, ((call.plain, None), *places))


def remember(
    module: nn.Module,
    args: Sequence[Any],
    holders: Mapping[str, Any],
    guards: Sequence[Guard],
    step: Step,
    known: slice | None,
) -> Memo | None:
    """`holders` has the module's tensors. With `known`, only those sizes of contiguous arguments have to stay."""
    if not (is_eager() and _native.holds(UNWATCHED, {})):
        return None
    x, given = args[0], [arg for arg in args if arg is not None]
    guards = [*guards, *UNWATCHED, (torch.is_grad_enabled, (), torch.is_grad_enabled(), bool)]
    guards += [(None, "_parameters", module._parameters, None)] + [(switch, "CUDA", True, bool)] * x.is_cuda
    guards += [(torch.get_autocast_dtype, (x.device.type,), autocast_of(x), None)] if autocast_of(x) else []
    tensors = [*given, *((vars(module) if holder is None else holder)[name] for name, holder in holders.items())]
    sizes: list[Any] = [list(t.shape) for t in tensors]
    strides: list[Any] = [list(t.stride()) for t in tensors]
    steps: list[Any] = [] if given[-1] is args[-1] else [lambda last: last is None, ((None, len(given)),)]
    if known is not None and len(given) == 1 and x.is_contiguous():
        sizes[0] = [size if d in range(x.dim())[known] else None for d, size in enumerate(x.shape)]
        strides[0], steps = [None] * x.dim(), [*steps, Tensor.is_contiguous, ((None, 0),)]
    same = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    places = *((None, i) for i in range(len(given))), *((holder, name) for name, holder in holders.items())
    return Memo((type(module), len(args), tuple(guards), same, places, *steps, *step))
