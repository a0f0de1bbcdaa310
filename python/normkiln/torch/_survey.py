"""Finds a call that a module takes, and keeps the proofs, which modules that are alike share."""

import inspect
import threading
import weakref
from typing import Any

import torch
from torch import nn

from normkiln.torch._layouts import apart
from normkiln.torch._library import DEFAULT_EPS
from normkiln.torch._proof import Call, Plan, guess_shapes, prove
from normkiln.torch._watch import OURS, Reach, Unproved, settings_of, settings_of_class, tensors_of

proofs: weakref.WeakKeyDictionary[type, dict[Any, Plan | tuple[str, Reach]]] = weakref.WeakKeyDictionary()
_one_at_a_time = threading.Lock()  # dispatch modes set flags of the whole process, and bring back what they found


def proof(module: nn.Module, call: Call) -> Plan:
    tensors = tuple((name, None if t is None else (t.shape, t.dtype)) for name, t in tensors_of(module).items())
    settings = repr((settings_of(module), settings_of_class(type(module)), sorted(vars(module).keys() - OURS)))
    known, key = proofs.setdefault(type(module), {}), (settings, tensors, call)
    if key not in known:
        try:
            with _one_at_a_time:
                known[key] = apart(lambda: prove(module, call))
        except Unproved as why:
            known[key] = why.reason, why.reach
    found = known[key]
    if isinstance(found, Plan):
        return found
    raise Unproved(*found)


def second_parameter(module: nn.Module) -> inspect.Parameter | None:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:3]
    return next((p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None)), None)


def survey(module: nn.Module) -> tuple[Call, Plan]:
    """The first guess at a call that can be proved."""
    if module._modules:
        raise Unproved("it has modules of its own", Reach.NO_NORM)
    tensors = [t for t in tensors_of(module).values() if t is not None]
    if any(nn.parameter.is_lazy(t) for t in tensors):
        raise Unproved("its parameters have no shape yet", Reach.NO_NORM)
    dtype = next((t.dtype for t in tensors if t.dtype in DEFAULT_EPS), torch.float32)
    seconds: list[tuple[Any, ...]] = [()] if second_parameter(module) is None else [(dtype, None), (None,)]
    reasons = []
    for call in [Call(shape, dtype, None, second) for shape in guess_shapes(module) for second in seconds]:
        try:
            return call, proof(module, call)
        except Unproved as why:
            reasons.append(why)
    raise max(reasons, key=lambda why: why.reach, default=Unproved("its parameters are too large", Reach.RAISED))
