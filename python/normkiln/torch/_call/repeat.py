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


def step(function: Any, *places: Place) -> Step:
    return function, places


def fixed(value: Any) -> Place:
    return value, None


def step_of(call: Call, trains: bool, places: Sequence[Place]) -> Step:
    return step(apply, fixed(call), *places) if trains else step(_native.run_on_tensors, fixed(call.plain), *places)


def remember(
    module: nn.Module,
    args: Sequence[Any],
    holders: Mapping[str, Any],
    guards: Sequence[Guard],
    known: slice,
    limit: int,
    last: Step,
) -> Memo | None:
    """`holders` has the places of the module's tensors.

    Of contiguous arguments only the `known` sizes have to stay, and x has to stay on its side of `limit` elements.
    """
    if not (is_eager() and _native.holds(UNWATCHED, {})):
        return None
    x, given = args[0], [arg for arg in args if arg is not None]
    guards = [*guards, *UNWATCHED, (torch.is_grad_enabled, (), torch.is_grad_enabled(), bool)]
    guards += [] if x.is_cpu else [(switch, "CUDA", True, bool)]
    guards += [(torch.get_autocast_dtype, (x.device.type,), autocast_of(x), None)] if autocast_of(x) else []
    steps: list[Any] = []
    tensors = [*given, *((vars(module) if holder is None else holder)[name] for name, holder in holders.items())]
    sizes: list[Any] = [list(t.shape) for t in tensors]
    strides: list[Any] = [list(t.stride()) for t in tensors]
    for i, arg in enumerate(args):
        if arg is None:
            steps += step(lambda absent: absent is None, (None, i))
        elif arg.is_contiguous():
            sizes[i] = [size if d in range(x.dim())[known] else None for d, size in enumerate(x.shape)]
            strides[i] = [None] * x.dim()
            steps += step(Tensor.is_contiguous, (None, i))
    if limit:
        was_below = x.numel() < limit
        steps += step(lambda x: (x.numel() < limit) is was_below, (None, 0))
    same = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    places = *((None, i) for i in range(len(given))), *((holder, name) for name, holder in holders.items())
    return Memo((type(module), len(args), tuple(guards), same, places, *steps, *last))
