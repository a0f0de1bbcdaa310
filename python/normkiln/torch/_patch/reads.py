"""Finds all that a module's forward can read, from its code, and refuses one that can touch anything else.

A forward may use its arguments, its module's tensors, plain values, torch's operators, and functions and classes that
keep the same rule. It may assign only to local names. Each value that it can read gets a guard.
"""

import abc
import builtins
import collections
import enum
import math
import numbers
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normkiln.torch._call.repeat import Guard
from normkiln.torch._patch.code import Unproved, refusal, scan

_PLAIN = (type(None), numbers.Number, np.bool_, str, slice, torch.dtype, torch.device, torch.memory_format)
_BUILTINS = """abs all any bool dict enumerate float getattr hasattr int isinstance len list max min pow range reversed
    str sum super tuple zip"""
_TRUSTED = [*map(vars(builtins).get, _BUILTINS.split()), *vars(math).values(), torch.autocast, torch.finfo, torch.Size]
_TRUSTED += [torch.dtype, torch.device, torch.compiler.is_compiling, np.sqrt, np.dtype, np.float16, np.float32]
_BASES = (object, dict, collections.OrderedDict, nn.Module, enum.Enum)  # their special methods are known
_NOT_IN_A_CALL = {f"__{name}__" for name in "init new init_subclass repr call deepcopy getstate setstate".split()}
_EMPTY = types.CellType()
_GLOBAL_HOOKS = [f"_global_{kind}_hooks" for kind in ("forward_pre", "forward", "backward_pre", "backward")]


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in dict.items(value)}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def guard(holder: Any, key: Any, value: Any) -> Guard:
    return holder, key, _snapshot(value), type(value)


def _is_torchs(value: Any) -> bool:
    """An operator, of which a probe sees all that it does."""
    name = getattr(value, "__name__", "")
    if isinstance(value, types.BuiltinFunctionType):
        spaces = [getattr(torch._C, space) for space in ("_VariableFunctions", "_nn", "_linalg")]
        return any(getattr(space, name, None) is value for space in spaces)
    return value is torch.norm or (isinstance(value, types.FunctionType) and value.__globals__ is vars(nn.functional))


class Reads:
    """It cannot tell whose attribute the code reads, so it looks for each such name in each object that it has met."""

    def __init__(self, module: nn.Module) -> None:
        self.guards: list[Guard] = []
        self.tensors: dict[str, Any] = {}  # for each of the module's that it names, the holder
        self.reason: Unproved | None = None
        self._own, self._names, self._strings = type(module).__mro__, {"forward"}, set[str]()
        self._met: dict[int, Any] = {}
        self._flags = {name: value for name, value in vars(module).items() if type(value) is bool}
        try:
            self._find(module)
        except Unproved as why:
            self.reason = Unproved(why.reason, why.reach)  # without the frames, which hold the module
        self._met.clear()
        # That a name is missing matters only if the code can go without it, or finds it further on.
        further = {key for holder, key, value, _ in self.guards if isinstance(holder, type) and value is not ...}
        further |= self._strings
        self.guards = [
            g for g in self.guards if g[2] is not ... or g[1] in further or (g[0] is None and g[1] in self.tensors)
        ]

    def _find(self, module: nn.Module) -> None:
        self._check("its class", type(module))
        done: set[tuple[int, str]] = set()
        while pairs := [
            (holder, name)
            for holder in [module, *self._met.values()]
            for name in sorted(self._strings if isinstance(holder, dict) else self._names)
            if (id(holder), name) not in done
        ]:
            for holder, name in pairs:
                done.add((id(holder), name))
                self._in_module(module, name) if holder is module else self._look_up(holder, name)
        for holder in self._met.values():
            if isinstance(holder, (list, dict)):
                changes = [name for name in sorted(self._names - {"get", "__getitem__"}) if hasattr(holder, name)]
                if changes:
                    raise refusal(f"a {type(holder).__name__}'s {changes[0]}")

    def _in_module(self, module: nn.Module, name: str) -> None:
        if name.startswith(("__", "gi_")) and name not in ("__getitem__", "__setitem__"):
            raise refusal(name)
        for holder in (None, module._parameters, module._buffers, module._modules):
            value = (vars(module) if holder is None else holder).get(name, ...)
            if isinstance(value, Tensor):
                self.tensors[name] = holder
            elif name != "forward":
                self._read(holder, name, value, f"self.{name}")
            if value is not ...:
                return

    def _look_up(self, holder: Any, name: str) -> None:
        if isinstance(holder, dict):
            self._check(repr(name), dict.get(holder, name))
        elif isinstance(holder, type):
            if holder not in _BASES:
                self._read(holder, name, vars(holder).get(name, ...), name)
            elif holder is nn.Module and name in vars(holder) and name != "forward" and not hasattr(Tensor, name):
                raise refusal(f"self.{name}")
        elif name in getattr(holder, "__dict__", ()):
            self._read(vars(holder), name, vars(holder)[name], name)

    def _read(self, holder: Any, key: str, value: Any, name: str) -> None:
        self.guards.append(guard(holder, key, value))
        self._check(name, value)

    def _check(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            self._strings.add(value)
        if value is ... or isinstance(value, _PLAIN) or id(value) in self._met:
            return
        if any(value is other for other in _TRUSTED) or _is_torchs(value):
            return
        if type(value) is type(Tensor) or (type(value) is type and issubclass(value, Exception)):  # not nn.Parameter
            return
        self._met[id(value)] = value
        if isinstance(value, (tuple, list, dict)):
            if type(value) not in (tuple, list, dict, torch.Size):
                self._check(name, type(value))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                # A table of classes, such as the activations of transformers, counts where a string can reach it.
                if not (type(key) is str and isinstance(item[0] if type(item) is tuple and item else item, type)):
                    self._check(name, item)
        elif isinstance(value, (staticmethod, classmethod, property)):
            self._check(name, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, types.FunctionType):
            self._check_function(value)
        elif type(value) in (type, abc.ABCMeta, enum.EnumType):
            self._check_class(value)
        elif type(value) is types.ModuleType and (value is torch or value is np or "__getattr__" not in vars(value)):
            return
        elif not isinstance(value, enum.Enum):
            raise refusal(name)

    def _check_function(self, function: types.FunctionType) -> None:
        self.guards.append(guard(function, "__code__", function.__code__))
        is_forward = any(vars(kind).get("forward") is function for kind in self._own)
        names, attributes, strings = scan(function.__code__, function.__globals__, self._flags if is_forward else {})
        self._names |= attributes
        self._strings |= strings
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in sorted(names):
            if name in cells:
                self._read(
                    cells[name], "cell_contents", cells[name].cell_contents if cells[name] != _EMPTY else ..., name
                )
            elif name in function.__globals__:
                self._read(function.__globals__, name, function.__globals__[name], name)
            else:
                self._check(name, vars(builtins).get(name))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._read(function, name, getattr(function, name), f"a default of {function.__name__}")

    def _check_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._check(base.__name__, base)
        if kind in _BASES:
            return
        if kind not in self._own and issubclass(kind, nn.Module):  # a call of it would fire these
            for name in _GLOBAL_HOOKS:
                self._read(vars(nn.modules.module), name, getattr(nn.modules.module, name), "a global hook")
        is_made = kind not in self._own and not kind.__module__.startswith("torch.nn.")
        for name, value in vars(kind).items():
            if name.startswith("__") and callable(value) and (is_made or name not in _NOT_IN_A_CALL):
                self._check(f"{kind.__name__}.{name}", value)
