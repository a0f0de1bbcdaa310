"""The calls of a patched module. It proves each new kind, and hands the next call of that kind to the native module."""

import functools
import numbers
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from normkiln import _native
from normkiln.torch import _third_derivative
from normkiln.torch._call import fallbacks, is_small_layer_norm, switch, why_not
from normkiln.torch._call.autograd import Call, apply, is_plain, wants_gradient
from normkiln.torch._call.op import CODES
from normkiln.torch._internals import UNWATCHED, TensorGuards, autocast_of, is_eager
from normkiln.torch._layouts import layout_of
from normkiln.torch._patch.code import Unproved
from normkiln.torch._patch.plan import Plan
from normkiln.torch._patch.proof import Kind
from normkiln.torch._patch.reads import Guard, Reads, guard
from normkiln.torch._patch.survey import guess_call, proof, second_parameter

STATE = "_normkiln"
_CHANGING = "a module's settings change from call to call"
_HOOKS = [f"_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]
_UNHOOKED = (
    *((None, name, {}, type(nn.Module()._forward_hooks)) for name in _HOOKS),
    *((vars(nn.modules.module), f"_global{name}", {}, type(nn.Module()._forward_hooks)) for name in _HOOKS),
)


class _Settings:
    """What holds for as long as nothing changes that the module's forward can read."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.kind, self.reads, self.second = type(module), Reads(module), second_parameter(module)
        self.guards, self.known = tuple(self.reads.guards), slice(0)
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
        if kwargs and list(kwargs) == list(_names_of(type(module))[len(args) : len(args) + len(kwargs)]):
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

        places = [
            (None, 0),
            (None, None if gate is None else 1),
            *((holders.get(n), n) for n in (plan.weight, plan.bias)),
        ]
        values = x, gate, tensors.get(plan.weight or ""), tensors.get(plan.bias or "")
        trains, function = wants_gradient(values), plan.run
        if trains and plan.is_torchs and x.is_cpu and is_small_layer_norm(x, x.shape[1 if plan.rows.element else -1]):
            if not plan.is_direct(trains) or plan.order:
                return fallbacks.note(fallbacks.SMALL)
            function = functools.partial(_small, x.shape[-plan.rows.rank :], plan.eps)
        try:
            y = function(*values)
        except _native.Refused as refusal:
            return fallbacks.note_refusal(*refusal.args)
        if function == plan.run and plan.is_direct(trains):
            call = Call.of(plan.spelling.op, plan.rows.rank, plan.order)
            function, first = (apply, call) if trains else (_native.run_on_tensors, call.plain)
            places = [(first, None), *plan.inputs(*places, (plan.eps, None))]
        if is_eager() and _native.holds(UNWATCHED, {}):
            self._remember(settings, args, tensors, trains, (function, tuple(places)))
        return y

    def _remember(self, settings: _Settings, args: Any, tensors: dict[str, Tensor], trains: bool, last: Any) -> None:
        x, given = args[0], [arg for arg in args if arg is not None]
        guards = *settings.guards, *UNWATCHED, (torch.is_grad_enabled, (), torch.is_grad_enabled(), bool)
        guards += () if x.is_cpu else ((switch, "CUDA", True, bool),)
        guards += ((torch.get_autocast_dtype, (x.device.type,), autocast_of(x), None),) if autocast_of(x) else ()
        sizes: list[Any] = [list(t.shape) for t in (*given, *tensors.values())]
        strides: list[Any] = [list(t.stride()) for t in (*given, *tensors.values())]
        checks: tuple[Any, ...] = () if given[-1] is args[-1] else (lambda gate: gate is None, ((None, 1),))
        if not trains and len(given) == 1 and x.is_contiguous():  # then the number of rows is free
            sizes[0] = [size if d in range(x.dim())[settings.known] else None for d, size in enumerate(x.shape)]
            strides[0], checks = [None] * x.dim(), (*checks, Tensor.is_contiguous, ((None, 0),))
        same = TensorGuards(*given, *tensors.values(), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        places = *((None, i) for i in range(len(given))), *((h, name) for name, h in settings.reads.tensors.items())
        self.of_forward, self.of_call = (
            (settings.kind, len(args), guards + more, same, places, *checks, *last) for more in ((), _UNHOOKED)
        )


@functools.lru_cache(256)
def _names_of(kind: Any) -> tuple[str, ...]:
    """Of the forward's first two parameters."""
    code = kind.forward.__code__
    return tuple(code.co_varnames[1 : min(3, code.co_argcount)])


def _value(holder: Any, key: str) -> Any:
    return holder.get(key, ...) if isinstance(holder, dict) else getattr(holder, key, ...)


def _small(shape: torch.Size, eps: float, x: Tensor, _: None, weight: Any, bias: Any) -> Tensor:
    fallbacks.note(fallbacks.SMALL)
    return _third_derivative.layer_norm(x, shape, weight, bias, eps)
