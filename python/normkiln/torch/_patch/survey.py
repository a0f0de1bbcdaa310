"""Finds a kind of call that a module takes, and keeps the proofs, which modules that are alike share."""

import inspect
import math
import threading
from typing import Any

import torch
from torch import nn

from normkiln.torch._call.op import CODES
from normkiln.torch._layouts import apart
from normkiln.torch._patch.code import Reach, Unproved
from normkiln.torch._patch.plan import Plan
from normkiln.torch._patch.proof import MOST_COLUMNS, Kind, prove, whole_numbers
from normkiln.torch._patch.reads import Reads

_MOST_PROOFS = 1024
_proofs: dict[Any, tuple[Plan | tuple[str, Reach], Any]] = {}  # with the values, whose addresses the key has
_one_at_a_time = threading.Lock()  # dispatch modes set flags of the whole process, and bring back what they found


def proof(module: nn.Module, reads: Reads, kind: Kind) -> Plan:
    values = [guard[1:] for guard in reads.guards]
    key = type(module), repr(values), kind, *((n, (t := getattr(module, n)).shape, t.dtype) for n in reads.tensors)
    with _one_at_a_time:
        if key not in _proofs:
            if len(_proofs) >= _MOST_PROOFS:
                del _proofs[next(iter(_proofs))]
            _proofs[key] = apart(lambda: _outcome(module, reads, kind)), values
        found = _proofs[key][0]
    if isinstance(found, Plan):
        return found
    raise Unproved(*found)


def _outcome(module: nn.Module, reads: Reads, kind: Kind) -> Plan | tuple[str, Reach]:
    try:
        return prove(module, reads, kind)
    except Unproved as why:
        return why.reason, why.reach


def second_parameter(module: nn.Module) -> str | None:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:3]
    return next(
        (p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None)), None
    )


def _shapes(reads: Reads, columns: list[tuple[int, ...]]) -> list[tuple[int | None, ...]]:
    """Those of x that the module may take."""
    shapes: list[tuple[int | None, ...]] = []
    for sizes in columns or [*whole_numbers(reads), (64,)]:
        if sizes[-1] > 1:
            shapes += [(None, None, *sizes[next(d for d, size in enumerate(sizes) if size > 1) :])]
        if max(sizes) == math.prod(sizes):
            shapes += [(None, max(sizes), *[None] * pixels) for pixels in (2, 1, 3)] + [(None, None, None, max(sizes))]
    return list(dict.fromkeys(shapes))


def guess_call(module: nn.Module, reads: Reads, device: torch.device) -> tuple[Kind, Plan]:
    """The first guess at a call that can be proved."""
    tensors = [getattr(module, name) for name in reads.tensors]
    if reads.reason is not None:
        raise Unproved(reads.reason.reason, reads.reason.reach)
    if any(nn.parameter.is_lazy(t) for t in tensors):
        raise Unproved("its parameters have no shape yet", Reach.NO_NORM)
    if any(t.numel() > MOST_COLUMNS for t in tensors):
        raise Unproved("its parameters are too large", Reach.RAISED)
    dtype = next((t.dtype for t in tensors if t.dtype in CODES), torch.float32)
    seconds: list[tuple[Any, ...]] = [()] if second_parameter(module) is None else [(dtype, None), (None,)]
    reasons = []
    for shape in _shapes(reads, [tuple(t.shape) for t in tensors if t.numel() > 1]):
        for kind in [Kind(shape, dtype, device, None, second) for second in seconds]:
            try:
                return kind, proof(module, reads, kind)
            except Unproved as why:
                reasons.append((why.reason, why.reach))
    raise Unproved(*max(reasons, key=lambda reason: reason[1]))
