"""@normkiln.op: an op file that is written as a Python function, and compiled for each kind of call when it comes."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normkiln import _cache, _compiler, _native, _ops
from normkiln._dtypes import BY_CODE, FLOATS, NAMES
from normkiln._dynamo import while_tracing
from normkiln._op_files import ops_in, with_wide
from normkiln._tracing import Traced

_CODES = {dtype.name: code for code, dtype in BY_CODE.items()}  # torch has the same names
_ALL: weakref.WeakValueDictionary[str, "Op"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Op:
    """It takes torch's tensors, with autograd, or arrays, and the options of a shipped op."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._traced = traced = Traced(function, scope)
        self._names = tuple(traced.inputs)
        self._typed = [i for i, o in enumerate(traced.inputs.values()) if o["kind"] in ("element", "group")]
        parameters = traced.signature.parameters.values()
        self._defaults = {
            p.name: p.default if traced.inputs[p.name]["kind"] == "scalar" else None
            for p in parameters
            if p.default is not p.empty
        }
        self._variants: dict[tuple[Any, ...], str] = {}
        self._key = str(next(_NUMBERS))  # torch.compile would take a number for a variable
        _ALL[self._key] = self

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        for name in self._names[len(inputs) :]:
            if name not in named and name not in self._defaults:
                raise TypeError(f"{self._traced.name} is missing {name}")
            inputs += (named.pop(name) if name in named else self._defaults[name],)
        key = [getattr(inputs[0], "is_cuda", None)]  # None for an array
        for place in self._typed:
            key.append(getattr(inputs[place], "dtype", None))
        return getattr(self, _variant(self._key, tuple(key)))(*inputs, **named)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the op file, for normkiln-gen."""
        text, file = self._traced.text(), Path(path).resolve()
        with self._at_the_users_line():
            _compiler.check(text)
        part = file.with_name(f"{file.name}.{os.getpid()}.part")
        try:
            part.write_text(text)
            part.replace(file)
        finally:
            part.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _at_the_users_line(self) -> Iterator[None]:
        try:
            yield
        except _compiler.Mistake as mistake:
            raise ValueError(self._traced.explain(str(mistake))) from None

    def _dtypes(self, given: tuple[Any, ...]) -> tuple[str, dict[str, str]]:
        """The op's, and those of the inputs that have another than they would by default."""
        codes = [_CODES.get(str(dtype).removeprefix("torch."), 0) for dtype in given]
        others = {}
        for place, dtype, code in zip(self._typed, given, codes, strict=True):
            name, declared = self._names[place], self._traced.inputs[self._names[place]]
            if dtype is None or type(dtype).__module__.startswith("torch.fx"):
                raise TypeError(f"{name} has no dtype; expected a tensor or an array, and no proxy of torch.fx")
            is_group = declared["kind"] == "group"
            usual = "f32" if is_group and NAMES[codes[0]] != "f64" else NAMES.get(codes[0], "")
            allowed = [NAMES[own] for own in FLOATS]
            if place > 0:
                allowed = [*dict.fromkeys([usual, "f32", "f16", "bf16", "f8e4m3"])]
                allowed += ["e8m0"] if is_group else ["i8", "bool"]
            if NAMES.get(code) not in allowed:
                raise TypeError(f"{name} has dtype {dtype}; expected one of {', '.join(allowed)}")
            if NAMES[code] != usual:
                others[name] = NAMES[code]
        return NAMES[codes[0]], others

    def _compile(self, key: tuple[Any, ...]) -> str:
        is_cuda, (dtype, others) = key[0], self._dtypes(key[1:])
        recipe = self._traced.text(others), "cuda" if is_cuda else _native.cpu_target(), dtype
        with self._at_the_users_line():
            library = _cache.cached(repr((_native.sources, recipe)), lambda: _compiler.shared_library(*recipe))
        forward: Any = _ops.Forward
        if is_cuda is not None:
            from normkiln.torch._ops import Forward as forward  # noqa: N813
        setattr(self, name := f"_variant_{next(_NUMBERS)}", forward(*with_wide(ops_in(library))[0]))
        self._variants[key] = name
        return name

    def __repr__(self) -> str:
        return f"<normkiln op {self._traced.name}({', '.join(self._names)})>"

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return str(vars(self)["__qualname__"])


@while_tracing
def _variant(which: str, key: tuple[Any, ...]) -> str:
    """Names the attribute with the compiled op: torch.compile takes only plain values from what it does not trace."""
    op = _ALL[which]
    return op._variants.get(key) or op._compile(key)


def op(function: Callable[..., Any]) -> Op:
    """Turns a function of an Element, and of others such as a Column, a Row, a Group or a float, into a fused op.

    The function runs once, now, on symbols. It returns one value, or a dict of outputs.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"@normkiln.op takes a function, but got a {type(function).__name__}")
    return Op(function, sys._getframe(1).f_locals)
