"""patch() and unpatch(), and the forward that a patched module gets."""

import contextlib
import inspect
import operator
import random
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from normkiln.torch import _third_derivative
from normkiln.torch._direct import Refused, is_eager, is_plain, wants_gradient
from normkiln.torch._layouts import apart, layout_of
from normkiln.torch._library import DEFAULT_EPS, PLAIN
from normkiln.torch._modules import AddLayerNorm, AddRMSNorm, LayerNorm2d
from normkiln.torch._proof import Call, Plan, guess_shapes, prove
from normkiln.torch._switch import check_environment
from normkiln.torch._watch import OURS, Unproved, settings_of, tensors_of

# Below this, torch's own autograd of LayerNorm is ahead of any that runs in Python.
_LEAST_ELEMENTS_TO_TRAIN = 1 << 14

# Modules that are alike share their proofs.
_proofs: weakref.WeakKeyDictionary[type, dict[Any, Plan | tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def _proof(module: nn.Module, call: Call) -> Plan:
    tensors = [(name, None if t is None else (t.shape, t.dtype)) for name, t in tensors_of(module).items()]
    known = _proofs.setdefault(type(module), {})
    key = (
        type(module).forward,
        repr(settings_of(module)),
        tuple(sorted(vars(module).keys() - OURS)),
        tuple(tensors),
        call,
    )
    if key not in known:
        try:
            known[key] = apart(lambda: prove(module, call))
        except Unproved as why:
            known[key] = why.args
    found = known[key]
    if isinstance(found, Plan):
        return found
    raise Unproved(*found)


def _second_parameter(module: nn.Module) -> inspect.Parameter | None:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[2:3]
    return next((p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None)), None)


def _survey(module: nn.Module) -> tuple[Call, Plan]:
    """The first guess at a call that can be proved."""
    if module._modules:
        raise Unproved("it has modules of its own", False)
    if not isinstance(vars(module).get("forward"), (type(None), Patched)):
        raise Unproved("something else has replaced its forward", False)
    tensors = [t for t in tensors_of(module).values() if t is not None]
    if any(nn.parameter.is_lazy(t) for t in tensors):
        raise Unproved("its parameters have no shape yet", False)
    dtype = next((t.dtype for t in tensors if t.dtype in DEFAULT_EPS), torch.float32)
    second = _second_parameter(module)
    seconds: list[tuple[Any, ...]] = [()] if second is None else [(dtype, None), (None,)]
    reasons = [Unproved("its parameters are too large for a norm", False)]
    for call in [Call(shape, dtype, None, second) for shape in guess_shapes(module) for second in seconds]:
        try:
            return call, _proof(module, call)
        except Unproved as why:
            reasons.append(why)
    # A guess that the module took tells more than one that it refused.
    raise min(reasons[1:] or reasons, key=lambda why: ("raised" in why.args[0], "no kernel" in why.args[0]))


class Patched:
    """The forward of one module. It proves each new kind of call, and leaves the others to the module's class."""

    __module__ = "normkiln.torch"  # pickles hold this name, and the module

    def __init__(self, module: nn.Module) -> None:
        self.module, self.is_active = module, True
        self._state: tuple[Any, ...] = ()
        self._read_settings: Any = len

    def __reduce__(self) -> tuple[Any, ...]:
        return Patched, (self.module,)

    @property
    def __wrapped__(self) -> Any:  # for inspect.signature()
        return type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if not torch.compiler.is_compiling() and self.is_active and is_eager():
            y = self._run(module, args, kwargs)
            if y is not None:
                return y
        return type(module).forward(module, *args, **kwargs)

    def _look_at(self, module: nn.Module) -> None:
        settings, second = settings_of(module), _second_parameter(module)
        self._plans: dict[Any, tuple[Plan, int, int] | None] = {}
        self._tensors, self._second = list(tensors_of(module)), second and second.name
        try:
            shape = _survey(module)[0].shape
            known = sum(size is not None for size in shape)
            self._known = slice(1, 2) if shape[-1] is None else slice(-known, None)
        except Unproved:
            self._known = slice(0)
        self._read_settings = operator.itemgetter(*settings)
        self._state = type(module).forward, len(vars(module)), self._read_settings(settings)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attributes = module.__dict__
        try:
            if (type(module).forward, len(attributes), self._read_settings(attributes)) != self._state:
                self._look_at(module)
        except (KeyError, RuntimeError):  # a setting is gone, or has become a tensor
            self._look_at(module)
        if kwargs:
            if len(args) != 1 or list(kwargs) != [self._second]:
                return None
            args = *args, *kwargs.values()
        if not 0 < len(args) <= (2 if self._second else 1) or not is_plain(x := args[0]) or not x.is_cpu:
            return None
        key = [x.dtype, x.dim(), x.shape[self._known], layout_of(x), len(args), torch._C._is_any_autocast_enabled()]
        if key[-1]:
            key[-1] = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        gate = args[1] if len(args) > 1 else None
        if gate is not None:
            if not is_plain(gate) or gate.shape != x.shape:
                return None
            key += gate.dtype, layout_of(gate)
        tensors, parameters = [], attributes["_parameters"]
        for name in self._tensors:
            tensor = parameters[name] if name in parameters else getattr(module, name, None)
            if tensor is not None and type(tensor) not in PLAIN:
                return None
            tensors.append(tensor)
            key.append(None if tensor is None else tensor.dtype)
        try:
            found = self._plans[tuple(key)]
        except KeyError:
            found = self._plans[tuple(key)] = self._plan_for(module, args, key[5] or None)
        if found is None:
            return None

        tensors.append(None)
        plan, weight, bias = found[0], tensors[found[1]], tensors[found[2]]
        trains = wants_gradient(x, gate, weight, bias)
        if trains and plan.is_torchs and x.numel() < _LEAST_ELEMENTS_TO_TRAIN:
            if plan.norm.views is not None or plan.norm.order is not None:
                return None
            return _third_derivative.layer_norm(x, key[2], weight, bias, plan.norm.eps)
        try:
            return plan.run(x, gate, weight, bias, trains) if x.numel() else None
        except Refused:
            return None

    def _plan_for(self, module: nn.Module, args: tuple[Any, ...], autocast: Any) -> tuple[Plan, int, int] | None:
        x, known = args[0], range(args[0].dim())[self._known]
        shape = tuple(size if d in known else None for d, size in enumerate(x.shape))
        if not known or x.dtype not in DEFAULT_EPS or 0 in shape:
            return None
        second = () if len(args) == 1 else (None,) if args[1] is None else (args[1].dtype, layout_of(args[1]))
        try:
            plan = _proof(module, Call(shape, x.dtype, layout_of(x), second, autocast))
        except Unproved:
            return None
        weight, bias = (-1 if name is None else self._tensors.index(name) for name in (plan.weight, plan.bias))
        return plan, weight, bias

    def release(self) -> nn.Module:
        self.is_active = False  # something may have wrapped it since
        for name, value in list(vars(self.module).items()):
            if name in OURS and getattr(value, "__self__", value) is self:
                del vars(self.module)[name]
        return self.module

    def replicate(self) -> nn.Module:
        """DataParallel's copies have parameters of their own."""
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        for name in OURS:
            del vars(replica)[name]
        return replica  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class Report:
    """By the names of modules: the op that replaced each, or why it was left. It prints as a table."""

    replaced: dict[str, str]
    left: dict[str, str]
    _classes: dict[str, str]

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for verb, outcomes in ("replaced by", self.replaced), ("left:", self.left):
            for name, outcome in outcomes.items():
                groups[self._classes[name], f"{verb} {outcome}"].append(name or "(the model)")
        rows = [("Modules", "Class", "Such as", "Result")]
        rows += [(str(len(names)), kind, names[0], outcome) for (kind, outcome), names in groups.items()]
        widths = [max(len(row[i]) for row in rows) for i in range(3)]
        lines = [f"{a:>{widths[0]}}  {b:{widths[1]}}  {c:{widths[2]}}  {d}" for a, b, c, d in rows]
        return "\n".join([*lines, f"{len(self.replaced)} replaced, {len(self.left)} left"])


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """The survey runs the forward of modules that are no norms."""
    states = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def patch(model: nn.Module) -> Report:
    """Makes the norms of a model run on normkiln's CPU kernels, in place, and returns what was replaced and left.

    A module is replaced only if it proves, on probe inputs, to compute what a kernel does.
    """
    _require_module(model)
    check_environment()
    report, proved = Report({}, {}, {}), []
    with _leaving_no_trace():
        for name, module in model.named_modules():
            report._classes[name] = type(module).__name__
            try:
                if type(module) in (AddLayerNorm, AddRMSNorm, LayerNorm2d):
                    raise Unproved("it runs our kernels already")
                if isinstance(module, torch.jit.ScriptModule):
                    raise Unproved("it is TorchScript", False)
                report.replaced[name] = str(_survey(module)[1])
                proved.append(module)
            except Unproved as why:  # a name decides only whether it is worth a mention
                if why.args[1:] != (False,) or "norm" in type(module).__name__.lower():
                    report.left[name] = why.args[0]
    for module in proved:
        if "forward" not in vars(module):
            forward = Patched(module)
            vars(module).update(zip(OURS, (forward, forward.release, forward.replicate), strict=True))
    return report


def unpatch(model: nn.Module) -> None:
    """Gives each module that patch() has replaced its own forward back."""
    _require_module(model)
    for module in model.modules():
        if isinstance(forward := getattr(vars(module).get(OURS[1]), "__self__", None), Patched):
            forward.release()
