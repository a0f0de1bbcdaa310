"""The forward of a patched module. It proves each new kind of call, and leaves the others to the module's class."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from normkiln.torch import _switch, _third_derivative
from normkiln.torch._checkpoints import innermost_hooks, may_run
from normkiln.torch._direct import Refused, is_eager, is_plain, is_too_small_to_train, wants_gradient
from normkiln.torch._layouts import layout_of
from normkiln.torch._library import DEFAULT_EPS, PLAIN
from normkiln.torch._proof import Call, Plan
from normkiln.torch._survey import proof, second_parameter, survey
from normkiln.torch._watch import OURS, STATE, Unproved, settings_of, settings_of_class, tensors_of

_TensorGuards = torch._C._dynamo.guards.TensorGuards


class _Proved(NamedTuple):
    plan: Plan
    weight: int  # places among the module's tensors, or -1
    bias: int


class _State:
    """What a module's proofs rest on, and the proofs."""

    def __init__(self, module: nn.Module) -> None:
        settings, second = settings_of(module), second_parameter(module)
        self._of_class = operator.attrgetter(*settings_of_class(type(module)))
        self._of_module = operator.itemgetter(*settings)
        counts = tuple(map(len, (vars(module), module._parameters, module._buffers, module._modules)))
        self._seen = self._of_module(settings), self._of_class(type(module)), counts
        self.repeat: Callable[..., Any] | None = None
        self._proved: dict[Any, _Proved | None] = {}
        self._tensors, self._second = list(tensors_of(module)), second and second.name
        try:
            shape = survey(module)[0].shape
            self._known = slice(1, 2) if shape[-1] is None else slice(-sum(size is not None for size in shape), None)
        except Unproved:
            self._known = slice(0)

    def __reduce__(self) -> tuple[Any, ...]:  # a copy starts anew
        return bool, ()

    def holds_for(self, module: nn.Module) -> bool:
        own = module.__dict__
        try:
            counts = len(own), len(own["_parameters"]), len(own["_buffers"]), len(own["_modules"])
            return (self._of_module(own), self._of_class(type(module)), counts) == self._seen
        except (AttributeError, KeyError, RuntimeError, ValueError):  # a setting is gone, or has become an array
            return False

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs:
            if len(args) != 1 or list(kwargs) != [self._second]:
                return None
            args = *args, *kwargs.values()
        if not 0 < len(args) <= (2 if self._second else 1) or not is_plain(x := args[0]):
            return None
        # Proofs run on the CPU, whose autocast has other rules than a GPU's.
        if not (x.is_cpu or (x.is_cuda and "CUDA" in _switch.enabled_keys and not torch.is_autocast_enabled("cuda"))):
            return None
        autocast = None
        if torch._C._is_any_autocast_enabled() and x.is_cpu and torch.is_autocast_enabled("cpu"):
            autocast = torch.get_autocast_dtype("cpu")
        sizes = x.shape
        key = [x.dtype, len(sizes), sizes[self._known], layout_of(x), len(args), autocast]
        gate = args[1] if len(args) > 1 else None
        if gate is not None:
            if not is_plain(gate) or gate.shape != sizes:
                return None
            key += gate.dtype, layout_of(gate)
        tensors, parameters = [], module._parameters
        for name in self._tensors:
            tensor = parameters[name] if name in parameters else getattr(module, name, None)
            if tensor is not None and type(tensor) not in PLAIN:
                return None
            tensors.append(tensor)
            key.append(None if tensor is None else tensor.dtype)
        try:
            proved = self._proved[tuple(key)]
        except KeyError:
            proved = self._proved[tuple(key)] = self._prove(module, args, autocast)
        if proved is None:
            return None

        tensors.append(None)
        plan, weight, bias = proved.plan, tensors[proved.weight], tensors[proved.bias]
        if not x.numel() or (run := _runner(plan, x, wants_gradient(x, gate, weight, bias))) is None:
            return None
        try:
            y = run(x, gate, weight, bias)
        except Refused:
            return None
        self.repeat = None
        if (
            not kwargs
            and x.is_cpu
            and autocast is None
            and args[-1] is not None
            and is_eager()
            and self._tensors == list(parameters)
        ):
            self.repeat = _repeater(args, parameters, run, weight, bias)
        return y

    def _prove(self, module: nn.Module, args: tuple[Any, ...], autocast: Any) -> _Proved | None:
        x, known = args[0], range(args[0].dim())[self._known]
        shape = tuple(size if d in known else None for d, size in enumerate(x.shape))
        if not known or x.dtype not in DEFAULT_EPS or 0 in shape:
            return None
        second = () if len(args) == 1 else (None,) if args[1] is None else (args[1].dtype, layout_of(args[1]))
        try:
            plan = proof(module, Call(shape, x.dtype, layout_of(x), second, autocast))
        except Unproved:
            return None
        return _Proved(plan, *(-1 if name is None else self._tensors.index(name) for name in (plan.weight, plan.bias)))


def _runner(plan: Plan, x: Tensor, trains: bool) -> Callable[..., Any] | None:
    """A function of x, gate, weight and bias. None if the original is quicker."""
    norm = plan.norm
    if not (trains and plan.is_torchs and is_too_small_to_train(x, x.shape[1] if norm.views else x.shape[-1])):
        return norm.forward if not trains and plan.spelling.prepare is None else functools.partial(plan.run, trains)
    if norm.views is not None or norm.order is not None:
        return None
    shape, eps = tuple(x.shape[-norm.rank :]), norm.eps
    return lambda x, _, weight, bias: _third_derivative.layer_norm(x, shape, weight, bias, eps)


def _repeater(args: tuple[Any, ...], parameters: Any, run: Callable[..., Any], weight: Any, bias: Any) -> Any:
    """Takes a call that is like this one, or gives None. Finding the plan again would take longer than a row does."""
    same, current, count, makes_graph = [*parameters.values()], parameters.values(), len(args), torch.is_grad_enabled()
    present = tuple(tensor for tensor in same if tensor is not None)
    # It compares types, dtypes, sizes, strides, whether gradients are required, and the thread's dispatch keys.
    matches = _TensorGuards(*args, *present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    modes, is_grad_enabled, is_ = torch._C._len_torch_function_stack, torch.is_grad_enabled, operator.is_

    def repeat(args: tuple[Any, ...], own: object) -> Any:
        if modes() or innermost_hooks(False) or forward_ad._current_level >= 0 or is_grad_enabled() is not makes_graph:
            return None
        if len(args) != count or own is not parameters or not all(map(is_, current, same)):
            return None
        return run(args[0], args[1] if count > 1 else None, weight, bias) if matches(*args + present) else None

    return repeat


def _is_watched() -> bool:
    """By a torch function mode other than that of a default device."""
    if not torch._C._len_torch_function_stack():
        return False
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


@functools.cache
def _forward_for(original: Callable[..., Any]) -> Callable[..., Any]:
    """One function for all modules of a class, since torch.compile compiles a block again for each other one."""

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (state := self.__dict__.get(STATE)) is not None:
            holds = state and state.holds_for(self)
            repeat = holds and not kwargs and state.repeat  # once, since another thread may replace it
            if repeat and (y := repeat(args, self._parameters)) is not None:
                return y
            if not torch.compiler.is_compiling() and may_run(not _is_watched()):
                if not holds:
                    state = self.__dict__[STATE] = _State(self)
                if (y := state.run(self, args, kwargs)) is not None:
                    return y
        return type(self).forward(self, *args, **kwargs)

    vars(forward)[STATE] = True
    return forward


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    make, arguments, state, *rest = reduced
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if name not in OURS or _is_foreign(name, value)}
    return new_patched, (make, arguments), state, *rest


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's copies have parameters of their own."""
    return remove(type(module)._replicate_for_data_parallel(module))


def _is_foreign(name: str, value: object) -> bool:
    return name == "forward" and STATE not in getattr(getattr(value, "__func__", None), "__dict__", ())


def has_foreign_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and _is_foreign("forward", module.forward)


def install(module: nn.Module) -> nn.Module:
    methods = _forward_for(type(module).forward), _reduce, _replicate, remove  # the last is for torch.jit.script
    vars(module).update(zip(OURS, [False, *(types.MethodType(method, module) for method in methods)], strict=True))
    return module


def remove(module: nn.Module) -> nn.Module:
    """If something has wrapped our forward since, that stays, and only calls the class's."""
    for name, value in list(vars(module).items()):
        if name in OURS and not _is_foreign(name, value):
            del vars(module)[name]
    return module


def new_patched(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return install(make(*arguments))


new_patched.__module__ = "normkiln.torch"  # pickles hold this name
