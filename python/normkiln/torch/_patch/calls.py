"""The calls of a patched module. It proves each new kind, and hands the next call of that kind to the native module."""

import functools
import inspect
import numbers
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from normkiln import _native
from normkiln.torch._call import fallbacks, least_to_train, why_not
from normkiln.torch._call.autograd import Call, is_plain, wants_gradient
from normkiln.torch._call.op import CODES
from normkiln.torch._call.repeat import Guard, Place, Step, fixed, remember, step, step_of
from normkiln.torch._internals import autocast_of
from normkiln.torch._layouts import layout_of
from normkiln.torch._patch.code import Unproved
from normkiln.torch._patch.plan import Plan, Rows
from normkiln.torch._patch.proof import Kind
from normkiln.torch._patch.reads import Reads, guard
from normkiln.torch._patch.survey import guess_call, proof, second_parameter
from normkiln.torch._third_derivative import small_layer_norm

STATE = "_normkiln"
_CHANGING = "a module's settings change from call to call"
_HOOKS = [f"_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]
_UNHOOKED: tuple[Guard, ...] = (
    *((None, name, {}, type(nn.Module()._forward_hooks)) for name in _HOOKS),
    *((vars(nn.modules.module), f"_global{name}", {}, type(nn.Module()._forward_hooks)) for name in _HOOKS),
)


class _Settings:
    """What holds for as long as nothing changes that the module's forward can read."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.kind, self.reads, self.second = type(module), Reads(module), second_parameter(module)
        holders = [(None, name, vars(module)[name], None) for name in ("_parameters", "_buffers")]
        self.guards, self.known = (*self.reads.guards, *holders), slice(0)
        self.plans: dict[Any, Plan | str] = {}
        self.reason = fallbacks.MISFIT
        try:
            shape = guess_call(module, self.reads, device)[0].shape
            self.known = slice(1, 2) if shape[-1] is None else slice(-sum(size is not None for size in shape), None)
        except Unproved as why:
            self.reason = why.reason

    def tensors(self, module: nn.Module) -> dict[str, Any]:
        return {n: (vars(module) if holder is None else holder).get(n) for n, holder in self.reads.tensors.items()}

    def hold_for(self, module: nn.Module) -> bool:
        is_same = self.kind is type(module) and _native.holds(self.guards, vars(module))
        return is_same and all([isinstance(tensor, Tensor) for tensor in self.tensors(module).values()])

    def plan_for(self, module: nn.Module, args: tuple[Any, ...], tensors: list[Tensor]) -> Plan | str:
        """Or why there is none."""
        x, gates = args[0], [None if gate is None else (gate.dtype, layout_of(gate)) for gate in args[1:]]
        if len(args) > 1 + bool(self.second) or (args[-1] is not None and args[-1].shape != x.shape):
            return "its arguments are not x and a gate of x's shape"
        key = x.dtype, x.device, layout_of(x), (gates[0] or (None,)) if gates else (), autocast_of(x)
        whole_key = key, x.dim(), x.shape[self.known], *[(t.dtype, t.shape) for t in tensors]
        if whole_key not in self.plans:
            known = range(x.dim())[self.known]
            shape = tuple(size if d in known else None for d, size in enumerate(x.shape))
            try:
                if not known or x.dtype not in CODES or 0 in shape:
                    raise Unproved(self.reason)
                self.plans[whole_key] = proof(module, self.reads, Kind(shape, *key))
            except Unproved as why:
                self.plans[whole_key] = why.reason
        return self.plans[whole_key] if x.numel() else "x is empty"


class Calls:
    """It holds its module weakly and none of its own methods, so that a deleted model is freed at once."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.count = weakref.ref(module), 0
        self.of_forward: Any = None  # what _native.repeat() takes
        self.of_call: Any = None  # the same, for a call without hooks
        self._settings: _Settings | None = None
        self._numbers: tuple[Guard, ...] = ()  # the guards of the settings that are numbers
        self._changes = self._changed_at = self._wait = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module(), STATE)

    def _is_settled(self, module: nn.Module) -> bool:
        """A proof takes as long as a thousand calls. So once numbers keep changing, they have to last before one."""
        own, settings = vars(module), self._settings
        if settings is not None:
            if settings.hold_for(module):
                return True
            self._settings = self.of_forward = self.of_call = None
            self._numbers = tuple(g for g in settings.guards if isinstance(g[2], numbers.Number))
        if not _native.holds(self._numbers, own):
            if settings is not None:
                self._changes = min(self._changes + 1, 7)
                patience = 4**self._changes // 32
                self._wait = 0 if self.count - self._changed_at > patience else patience
            self._changed_at = self.count
            self._numbers = tuple(guard(h, k, _value(own if h is None else h, k)) for h, k, *_ in self._numbers)
        return self.count - self._changed_at >= self._wait

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None, with the reason counted, if no kernel ran."""
        if kwargs and list(kwargs) == list(_names_of(type(module).forward)[len(args) : len(args) + len(kwargs)]):
            args, kwargs = (*args, *kwargs.values()), {}
        if kwargs or not args or not isinstance(args[0], (Tensor, torch.fx.Proxy)):
            return fallbacks.note("a module's arguments are not x and a gate")
        if reason := why_not(args, None if self._is_settled(module) else _CHANGING):
            return fallbacks.note(reason)
        x, gate = args[0], args[1] if len(args) > 1 else None
        settings = self._settings = self._settings or _Settings(module, x.device)
        holders, tensors = settings.reads.tensors, settings.tensors(module)
        if not all(map(is_plain, [*tensors.values(), x if gate is None else gate])):
            return fallbacks.note(fallbacks.UNUSUAL)
        plan = settings.plan_for(module, args, list(tensors.values()))
        if isinstance(plan, str):
            return fallbacks.note(f"{type(module).__name__} is not proved for a call: {plan}")

        plan = plan if all(arg is None or arg.requires_grad for arg in args) else plan.for_constants()
        columns = [(holders.get(name or ""), name) for name in (plan.weight, plan.bias)]
        trains = wants_gradient([*args, *(tensors[name] for _, name in columns if name)])
        limit = least_to_train(plan.rows.seen(x), plan.rows.rank) if trains and plan.is_torchs else 0
        last = _step_for(plan, x, [(None, 0), (None, None if gate is None else 1), *columns], trains, limit)
        try:
            y = _native.repeat((type(module), len(args), (), *last), module, args)
        except _native.Refused as refusal:
            return fallbacks.note(fallbacks.for_status(refusal.args[0]))
        if memo := remember(module, args, holders, settings.guards, settings.known, limit, last):
            self.of_forward, self.of_call = memo, (*memo[:2], memo[2] + _UNHOOKED, *memo[3:])
        return y


def _step_for(plan: Plan, x: Tensor, places: list[Place], trains: bool, limit: int) -> Step:
    """The places are those of x, gate, weight and bias."""
    if x.numel() < limit:
        small = functools.partial(_small_in_view, plan.rows) if plan.rows.element else small_layer_norm
        shape = tuple(plan.rows.seen(x).shape[-plan.rows.rank :])
        return step(small, places[0], fixed(shape), *places[2:], fixed(plan.eps))
    if not plan.is_direct(trains):
        return step(plan.run, *places)
    return step_of(Call.of(plan.spelling.op, plan.rows.rank, plan.order), trains, plan.inputs(*places, fixed(plan.eps)))


@functools.lru_cache(256)
def _names_of(forward: Any) -> list[str]:
    """Of its first two parameters."""
    return list(inspect.signature(forward).parameters)[1:3]


def _value(holder: Any, key: str) -> Any:
    return holder.get(key, ...) if isinstance(holder, dict) else getattr(holder, key, ...)


def _small_in_view(rows: Rows, x: Tensor, *rest: Any) -> Tensor:
    return rows.back(small_layer_norm(rows.seen(x), *rest))
