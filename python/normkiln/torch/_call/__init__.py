"""The one route from an op and its tensors to a kernel. Everything else in normkiln.torch only chooses the op."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from normkiln import _native, layer_norm
from normkiln.torch._call import checkpoints, fallbacks, operators
from normkiln.torch._call.autograd import PLAIN, Call, Order, wants_gradient
from normkiln.torch._call.op import Op
from normkiln.torch._internals import is_eager, is_transformed

switch = {"CPU": False, "CUDA": False}  # the keys for which enable() is in force


def why_not(
    inputs: Sequence[Any], objection: str | None = None, is_small: Callable[[], bool] | None = None
) -> str | None:
    """Why a call may not go to a kernel, or None. The kernel itself then checks shapes and dtypes.

    The caller may have an `objection` of its own that can pass. `is_small` tells whether torch's LayerNorm would train
    faster on a CPU.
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
    if is_compiling:
        return objection
    if checkpoints.is_active() and torch.is_grad_enabled():
        objection = checkpoints.settle(objection)
    if objection is None and is_small is not None and x.is_cpu and wants_gradient(inputs) and is_small():
        return fallbacks.SMALL
    return objection


def run(
    op: Op,
    inputs: Sequence[Any],
    rank: int,
    otherwise: Callable[[], Any],
    order: Order = (),
    is_small: Callable[[], bool] | None = None,
) -> Any:
    """Gives the op's one output or a tuple, or else counts the reason and gives what `otherwise` does."""
    reason = why_not(inputs, None, is_small)
    if reason is None and is_dynamo_compiling():
        if op.misfit(inputs, rank) is None:
            return operators.traced(op, inputs, rank, order)
        reason = fallbacks.MISFIT
    if reason is None:
        try:
            return Call.of(op, rank, order)(inputs, wants_gradient(inputs))
        except _native.Refused as error:
            refusal = error.args
        check_environment()
    result = otherwise()  # a mistake in the call gets its own error, also under strict()
    fallbacks.note_refusal(*refusal) if reason is None else fallbacks.note(reason)
    return result


def is_small_layer_norm(x: torch.Tensor, width: int) -> bool:
    """Whether torch's own autograd is ahead of any that runs in Python. A row costs torch as much as 96 elements."""
    return x.numel() * (width + 96) < width << 16


def check_environment() -> None:
    """A bad variable makes the library refuse every call, which would look like a misfit."""
    with contextlib.suppress(NotImplementedError):  # from a narrowed build
        layer_norm(np.ones(1, np.float32), 1)
