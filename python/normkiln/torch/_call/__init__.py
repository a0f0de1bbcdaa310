"""The one route from an op and its tensors to a kernel. Everything else in normkiln.torch only chooses the op."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from normkiln import _native, layer_norm
from normkiln.torch._call import checkpoints, fallbacks, operators
from normkiln.torch._call.autograd import PLAIN, Call, Order, wants_gradient
from normkiln.torch._call.op import Op
from normkiln.torch._internals import is_eager, is_transformed

_LEAST_WORK_TO_TRAIN = 96 << 10

switch = {"CPU": False, "CUDA": False}  # the keys for which enable() is in force


def why_not(inputs: Sequence[Any], objection: str | None = None) -> str | None:
    """Why a call may not go to a kernel, or None. The kernel itself then checks shapes and dtypes.

    The caller may have an `objection` of its own, which can pass, as the switch's position does.
    """
    x, is_compiling = inputs[0], is_dynamo_compiling()
    if is_transformed() if is_compiling else not is_eager():
        objection = objection or fallbacks.TRACED
    for value in inputs:
        if type(value) in PLAIN:
            if value.layout is not torch.strided or value.is_nested or (not is_compiling and value.is_neg()):
                return fallbacks.UNUSUAL
        elif value is not None and not isinstance(value, (float, int, torch.SymFloat)):
            return objection or fallbacks.UNUSUAL
    if not x.is_cpu:
        if not x.is_cuda:
            return fallbacks.DEVICE
        objection = objection or (None if switch["CUDA"] else fallbacks.CUDA_IS_OFF)
    is_in_checkpoint = not is_compiling and checkpoints.is_active() and torch.is_grad_enabled()
    return checkpoints.settle(objection) if is_in_checkpoint else objection


def least_to_train(x: torch.Tensor, rank: int) -> int:
    """The elements below which torch's LayerNorm with its own autograd is ahead of any autograd that runs in Python.

    That is measured on CPUs. A row costs torch as much as 96 elements, and an element costs it more in 16 bits or away
    from its neighbours.
    """
    if not x.is_cpu or x.dim() < rank:
        return 0
    width, cost = x.shape[-rank:].numel(), 1 + (x.itemsize == 2) + 2 * (x.stride(-1) > 1)
    return _LEAST_WORK_TO_TRAIN * width // (width * cost + 96)


def attempt(op: Op, inputs: Sequence[Any], rank: int, order: Order = (), may_be_small: bool = False) -> Any:
    """Gives the op's one output or a tuple, or else the reason why no kernel ran, for fallbacks.instead()."""
    if reason := why_not(inputs):
        return reason
    if is_dynamo_compiling():
        return fallbacks.MISFIT if op.misfit(inputs, rank) else operators.traced(op, inputs, rank, order)
    trains, x = wants_gradient(inputs), inputs[0]
    if trains and may_be_small and x.numel() < least_to_train(x, rank):
        return fallbacks.SMALL
    try:
        return Call.of(op, rank, order)(inputs, trains)
    except _native.Refused as refusal:
        check_environment()
        return fallbacks.for_status(refusal.args[0])


def check_environment() -> None:
    """A bad variable makes the library refuse every call, which would look like a misfit."""
    with contextlib.suppress(NotImplementedError):  # from a narrowed build
        layer_norm(np.ones(1, np.float32), 1)
