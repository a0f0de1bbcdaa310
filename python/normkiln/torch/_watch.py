"""Runs a module's forward so that nothing can tell, and refuses one whose results could not vouch for other inputs.

A forward that only does smooth arithmetic, and that branches on no value and no size, is one analytic function. If it
agrees with a kernel on random inputs, it agrees on all.
"""

import contextlib
import copy
import enum
import numbers
import operator
import random
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_ADDITIONS = "add native_layer_norm _fused_rms_norm"  # where eps is found
_REDUCTIONS = "mean sum var var_mean std linalg_vector_norm native_layer_norm _fused_rms_norm"
_ROOTS = "sqrt rsqrt pow std linalg_vector_norm native_layer_norm _fused_rms_norm"
_SMOOTH = """add sub rsub mul div neg addcmul pow square sqrt rsqrt reciprocal silu sigmoid scalar_tensor lift_fresh
    _to_copy clone detach alias view _unsafe_view permute transpose t ones_like unsqueeze expand promote_types"""
_VALUES = (
    type(None),
    numbers.Number,
    np.bool_,
    str,
    torch.dtype,
    enum.Enum,
    types.FunctionType,
    types.BuiltinFunctionType,
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_GLOBAL_HOOKS = "forward_pre", "forward", "backward_pre", "backward"

# What patch() puts into a module. The first is false until a call has been seen.
STATE = "_normkiln"
OURS = (STATE, "forward", "__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__")


class Reach(enum.IntEnum):
    """How far a proof came. Of several guesses at a call, the one that came furthest tells the most."""

    RAISED = 0
    NO_NORM = 1
    RAISED_IN_NORM = 2
    NO_KERNEL = 3
    NORM = 4


class Unproved(Exception):
    """Its reason completes "The module is left alone, since ..."."""

    def __init__(self, reason: str, reach: Reach = Reach.NORM) -> None:
        super().__init__(reason)
        self.reason, self.reach = reason, reach


def _is_value(value: object) -> bool:
    if type(value) is _Withheld:
        return False
    return all(map(_is_value, value)) if isinstance(value, (tuple, list)) else isinstance(value, _VALUES)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE and name not in OURS}


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes whose changes a comparison shows."""
    return {name: copy.deepcopy(value) for name, value in _attributes(module).items() if _is_value(value)}


def settings_of_class(kind: type) -> dict[str, Any]:
    """Likewise, with the methods, up to those of nn.Module."""
    names = [name for base in kind.__mro__ if base not in nn.Module.__mro__ for name in vars(base)]
    values = {name: getattr(kind, name) for name in ["forward", *names] if not name.startswith("__")}
    return {name: value for name, value in values.items() if _is_value(value)}


def tensors_of(module: nn.Module) -> dict[str, Tensor | None]:
    own = {name: value for name, value in _attributes(module).items() if issubclass(type(value), Tensor)}
    return {**module._parameters, **module._buffers, **own}


class _Withheld:
    """Stands for an attribute that could change unseen, or that a probe could change."""

    def __init__(self, name: str) -> None:
        vars(self)["withheld"] = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unproved(f"it uses self.{vars(self)['withheld']}, which can change unseen")

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __call__ = __bool__ = __len__ = __iter__ = _refuse
    __eq__ = __contains__ = __float__ = __index__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    __class__ = property(_refuse)  # which isinstance() asks


class _FreeSize:
    """A size that differs from call to call. It may shape a view, and nothing else."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __index__(self) -> int:
        return self._size

    def _refuse(self, *_: object) -> NoReturn:
        raise Unproved("it depends on the number of rows")

    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __hash__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._size == other._size if isinstance(other, _FreeSize) else self._refuse()

    def __mul__(self, other: SupportsIndex) -> "_FreeSize":
        return _FreeSize(self._size * operator.index(other))

    __rmul__ = __mul__


class _Sizes(TorchFunctionMode):
    def __init__(self, free: Sequence[int]) -> None:
        super().__init__()
        self._free = free

    def _marked(self, size: int) -> SupportsIndex:
        return _FreeSize(size) if any(size % prime == 0 for prime in self._free) else size

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:  # which drops a slice that is longer than the probe
            parts = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(part, slice) and part != slice(None) for part in parts):
                raise Unproved("it calls aten::slice")
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Size):
            return tuple(map(self._marked, result))
        if function in (
            Tensor.__len__,
            Tensor.tolist,
            Tensor.numpy,
            Tensor.__array__,
            Tensor.data_ptr,
            Tensor.register_hook,
            Tensor.retain_grad,
        ):
            raise Unproved(f"it calls {function.__name__}")
        return self._marked(result) if function in (Tensor.size, Tensor.numel, torch.numel) else result


class Trace(TorchDispatchMode):
    """What a forward did. An operator that is not smooth ends it before it runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators: list[str] = []
        self.added: list[float] = []
        self.used: set[int] = set()  # the tensors' id()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    @property
    def normalises(self) -> bool:
        return all(any(name in kind.split() for name in self.operators) for kind in (_REDUCTIONS, _ROOTS))

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.removesuffix("_")
        is_whole_slice = name == "slice" and args[2:3] in ((), (0,)) and all(end >= 1 << 62 for end in args[3:])
        if not is_whole_slice and name not in _SMOOTH.split() + _REDUCTIONS.split():
            raise Unproved("it branches on a value" if name == "_local_scalar_dense" else f"it calls aten::{name}")
        self.operators.append(name)
        self.used.update(id(arg) for arg in args)
        if name in _ADDITIONS.split():
            self.added += [arg for arg in args if isinstance(arg, (float, int))]
            self.added += [float(arg) for arg in args if isinstance(arg, Tensor) and arg.dim() == 0]
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _without_global_hooks() -> Iterator[None]:
    """A forward may make a module and call it. Other threads keep the hooks."""
    thread = threading.get_ident()

    def elsewhere(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if threading.get_ident() == thread else hook(*args)

    tables = [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in _GLOBAL_HOOKS]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]
    for table, key, hook in hooks:
        table[key] = elsewhere(hook)
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook


@contextlib.contextmanager
def _without_chance() -> Iterator[None]:
    def states() -> Any:
        of_numpy: Any = np.random.get_state()
        return random.getstate(), (of_numpy[0], of_numpy[1].tolist(), *of_numpy[2:])

    before = states()
    try:
        yield
    finally:
        if has_moved := states() != before:
            random.setstate(before[0])
            np.random.set_state(before[1])
    if has_moved:
        raise Unproved("it draws random numbers")


def stand_in(module: nn.Module, tensors: Mapping[str, Any]) -> Callable[..., Any]:
    """The forward of a twin that has these tensors, and that shares nothing with the module that it could change."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(nn.Module()))
    vars(twin).update({name: _Withheld(name) for name in _attributes(module)} | settings_of(module) | dict(tensors))
    twin._parameters.update({name: tensors[name] for name in module._parameters})
    twin._buffers.update({name: tensors[name] for name in module._buffers})

    def state(inputs: Sequence[Any]) -> object:
        given = [*inputs, *tensors_of(twin).values()]
        return list(vars(twin)), settings_of(twin), [(id(t), t._version) for t in given if t is not None]

    def forward(*inputs: Any, trace: Trace, free: Sequence[int]) -> Any:
        before = state(inputs)
        try:
            with _without_global_hooks(), _without_chance(), trace, _Sizes(free):
                result = type(twin).forward(twin, *inputs)
        except Unproved:
            raise
        except Exception as error:
            raise Unproved(f"it raised {type(error).__name__} on probe inputs", Reach.RAISED) from error
        if state(inputs) != before:
            raise Unproved("it changes its input or its own state")
        if type(result) is not Tensor:
            raise Unproved("its result is not one tensor")
        return result

    return forward
