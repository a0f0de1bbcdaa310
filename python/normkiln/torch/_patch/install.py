"""Puts our forward into a module so that it stays there, and takes it out again. The module keeps its class."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normkiln import _native
from normkiln.torch._call import fallbacks
from normkiln.torch._patch.calls import STATE, Calls

_SLOTS = ("forward", "_old_forward")  # a hook of accelerate has the first, and calls the second


@functools.lru_cache(256)
def _methods_for(kind: Any, original: Any) -> dict[str, Callable[..., Any]]:
    """They have no globals, since they get those of the original, in which torch.jit.script looks up its names."""
    is_compiling, repeat, refused, note = (
        torch.compiler.is_dynamo_compiling,
        _native.repeat,
        _native.Refused,
        fallbacks.note,
    )
    traced, class_of, attribute, hold, gone = fallbacks.TRACED, type, getattr, _hold, _gone

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            gone()
        if is_compiling():
            note(traced)
        elif self.is_installed:
            self.count += 1
            try:
                y = None if kwargs else repeat(self.of_forward, module, args)
            except refused:
                y = None
            if y is not None or (y := self.run(module, args, kwargs)) is not None:
                return y
        return class_of(module).forward(module, *args, **kwargs)

    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Libraries take forwards off, as the package kernels does whenever a model's mode is switched."""
        module: Any = self.module()
        if is_compiling():
            innermost = module.__dict__.get("_old_forward", module.__dict__.get("forward"))
            if attribute(innermost, "__self__", None) is not self:  # or our forward counts it
                note(traced)
            return class_of(module)._call_impl(module, *args, **kwargs)
        if not kwargs and attribute(module.__dict__.get("forward"), "__self__", None) is self:
            try:
                if (y := repeat(self.of_call, module, args)) is not None:
                    self.count += 1
                    return y
            except refused:
                pass
        hold(self, module)
        count = self.count
        y = class_of(module)._call_impl(module, *args, **kwargs)
        if self.count == count:
            note("something else has replaced a patched module's forward")
        return y

    def own(function: Any) -> Any:  # torch.compile limits how often it compiles one code object
        code = function.__code__.replace(co_qualname=f"{kind.__qualname__}.{function.__code__.co_name}")
        copy = types.FunctionType(code, getattr(original, "__globals__", {}), None, None, function.__closure__)
        return functools.update_wrapper(copy, original) if function is forward else copy

    others = {"__reduce_ex__": _reduce, "_replicate_for_data_parallel": _replicate}
    return {"forward": own(forward), "_call_impl": own(_call_impl), **others}


def _gone() -> None:
    raise ReferenceError("normkiln: this forward has outlived its patched module; keep the module too")


class _Installed(Calls):
    is_installed = True

    def method(self, name: str) -> Any:
        kind: Any = type(self.module())
        return types.MethodType(_methods_for(kind, kind.forward)[name], self)

    forward = property(lambda self: self.method("forward"))  # a pickle finds a method by its name


def _is_stock(module: nn.Module, name: str) -> bool:
    """Whether that attribute is the class's forward."""
    return getattr(module, name, None) == types.MethodType(type(module).forward, module)


def _hold(calls: Any, module: nn.Module) -> None:
    for name in _SLOTS:
        if (name == "forward" or name in vars(module)) and _is_stock(module, name):
            vars(module)[name] = calls.forward


def has_foreign_forward(module: nn.Module) -> bool:
    name = _SLOTS["_hf_hook" in vars(module) and "_old_forward" in vars(module)]
    return type(getattr(getattr(module, name), "__self__", None)) is not _Installed and not _is_stock(module, name)


def install(module: nn.Module) -> nn.Module:
    if STATE not in vars(module):
        calls = vars(module)[STATE] = _Installed(module)
        vars(module).update(
            {name: calls.method(name) for name in ("_call_impl", "__reduce_ex__", "_replicate_for_data_parallel")}
        )
    _hold(vars(module)[STATE], module)
    return module


def _without_ours(attributes: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    own = {
        n: v
        for n, v in attributes.items()
        if n != STATE and not (type(v) is types.MethodType and type(v.__self__) is _Installed)
    }
    if "_old_forward" in attributes:
        own.setdefault("_old_forward", types.MethodType(type(module).forward, module))
    return own


def remove(module: nn.Module) -> nn.Module:
    """If something has wrapped our forward since, that stays, and only calls the class's."""
    if STATE in vars(module):
        vars(module)[STATE].is_installed = vars(module)[STATE].module() is not module
        kept = _without_ours(vars(module), module)
        for name in vars(module).keys() - kept.keys():
            del vars(module)[name]
        vars(module).update(kept)
    return module


def _reduce(calls: Calls, protocol: int) -> Any:
    module: Any = calls.module()
    kind: Any = type(module)
    make, arguments, state, *rest = kind.__reduce_ex__(module, max(protocol, 2))
    return new_patched, (make, arguments), _without_ours(state, module) if isinstance(state, dict) else state, *rest


def _replicate(calls: Calls) -> nn.Module:
    """DataParallel's copies have parameters of their own."""
    module: Any = calls.module()
    return install(remove(type(module)._replicate_for_data_parallel(module)))


def new_patched(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return install(make(*arguments))


new_patched.__module__ = "normkiln.torch"  # pickles hold this name
