"""The op files of the shipped library and of loaded ones, as far as NumPy and PyTorch treat them alike."""

import functools
import hashlib
import inspect
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from normkiln import _native
from normkiln._entry import Entry, Operand


class OpFile:
    """Or a norm. Its graph is one of those that generators/spec/op/graphs.h describes."""

    def __init__(self, graph: Any, description: str, entries: Sequence[Any]) -> None:
        self.graph = graph
        self.forward, *backward = map(Entry.read, entries)
        self.backward = backward[0] if backward else None
        self.name = self.forward.op
        self.width_multiple: int = graph["width_multiple"]  # the size of its groups, if it has any
        file = json.loads(description)["file"] if description else {}
        self.about: str = file.get("about", "")
        meaning = json.dumps([file.get(key) for key in ("inputs", "formula", "outputs")]).replace(" ", "")
        self.digest = hashlib.sha256(meaning.encode()).hexdigest()[:16]


class _Required:
    """Stands for no default in a signature, where Python allows that only before the first default."""

    def __repr__(self) -> str:
        return "<required>"


def name_of_out(inputs: Sequence[str]) -> str:
    name = "out"
    while name in inputs:
        name += "_"
    return name


class Function:
    """What a user calls. Its signature is data, so that no text of an op file ever becomes code."""

    def __init__(self, op: OpFile, inputs: Sequence[Operand], options: Sequence[str], named: bool = False) -> None:
        self.__name__, self.__doc__, self._digest = op.name, op.about, op.digest
        self.library: Library | None = None
        self._names = tuple(operand.name for operand in inputs)
        self._required = tuple(operand.name for operand in inputs if not operand.optional)
        self._most_positional = 0 if named else len(inputs)
        kind = inspect.Parameter.KEYWORD_ONLY if named else inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = []
        no_default: object = inspect.Parameter.empty
        for operand in inputs:
            parameters.append(inspect.Parameter(operand.name, kind, default=None if operand.optional else no_default))
            if operand.optional and not named:
                no_default = _Required()
        parameters += [inspect.Parameter(option, inspect.Parameter.KEYWORD_ONLY, default=1) for option in options]
        self._out = "" if named else name_of_out(self._names)
        parameters += [inspect.Parameter(self._out, inspect.Parameter.KEYWORD_ONLY, default=None)] if self._out else []
        self.__signature__ = inspect.Signature(parameters)

    def _destinations(self, out: Any, count: int) -> tuple[Any, ...]:
        """Returns a value for each output, with None for those to allocate."""
        given = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(given) != count:
            raise TypeError(
                f"{self._out} has {len(given)} tensors, but {self.__name__} has {count} outputs; "
                "pass a tuple, with None for those to allocate"
            )
        return given

    def _bind(self, given: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns a value for each input, with None for those that are left out."""
        if len(given) > self._most_positional:
            raise TypeError(f"{self.__name__} takes {self._most_positional} inputs by position, but got {len(given)}")
        rest = self._names[len(given) :]
        for name in named:
            if name in self._names and name not in rest:
                raise TypeError(f"{self.__name__} got {name} twice")
            if name not in rest:
                raise TypeError(f"{self.__name__} has no input {name}; it has {', '.join(self._names)}")
        for name in rest:
            if name not in named and name in self._required:
                raise TypeError(f"{self.__name__} is missing {name}")
        return given + tuple([named.get(name) for name in rest])

    def __repr__(self) -> str:
        return f"<normkiln op {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.library, self.__name__), self._digest

    def __setstate__(self, digest: str) -> None:
        if digest != self._digest:
            raise ValueError(f"the library's {self.__name__} has other operands or another formula than the pickled op")

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Library:
    """Has a function for each op. A pickle keeps the call of `load` that gives it again."""

    def __init__(self, functions: Sequence[Function], load: Callable[..., "Library"], *arguments: object) -> None:
        self.__origin = load, arguments
        for function in functions:
            function.library = self
            vars(self).setdefault(function.__name__, function)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def __dir__(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Function)]

    def __repr__(self) -> str:
        return f"<normkiln ops: {', '.join(dir(self)) or 'none'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__origin

    def __deepcopy__(self, memo: object) -> Self:
        return self


# A library stays loaded, since a call on another thread may be in it. So each is loaded once.
_opened: dict[bytes, object] = {}  # by the hash of its bytes


def _open(path: str | os.PathLike[str]) -> object:
    with Path(path).open("rb") as file:
        content = file.read(8)
        if content.startswith(b"\x7fELF"):  # any other file is refused by its start, and may be endless
            content += file.read()
    return _open_content(content)


def _open_content(content: bytes) -> object:
    key = hashlib.sha256(content).digest()
    if key not in _opened:
        _opened[key] = _native.open_library(content)
    return _opened[key]


@functools.cache
def _contents(library: object) -> tuple[tuple[OpFile, ...], dict[str, Any]]:
    text, ops = _native.load_ops(library)
    graphs = json.loads(text)
    return tuple(OpFile(graph, *op) for graph, op in zip(graphs["ops"], ops, strict=True)), graphs["norms"]


_all_shipped, NORM_GRAPHS = _contents(None)
PRIVATE = tuple(op for op in _all_shipped if op.name.startswith("private_"))  # they serve normkiln.torch alone
SHIPPED = tuple(op for op in _all_shipped if op not in PRIVATE)


def read_library(path: str | os.PathLike[str]) -> tuple[OpFile, ...]:
    try:
        return _contents(_open(path))[0]
    except RuntimeError as error:
        raise ValueError(f"{path}: {error}") from None


def ops_in(content: bytes) -> tuple[OpFile, ...]:
    return _contents(_open_content(content))[0]


def with_wide(files: Sequence[OpFile]) -> list[tuple[OpFile, OpFile]]:
    """An op with "either" inputs is followed by a wide one of its name, with those in f32. Others stand for both."""
    groups = [list(group) for _, group in itertools.groupby(files, lambda op: op.name)]
    return [(group[0], group[-1]) for group in groups]


def use_kernels(path: str | os.PathLike[str] | None) -> list[str]:
    """Puts the tuned kernels of a shared library in front of the shipped ones, and returns their names.

    It holds for NumPy and PyTorch in the whole process, until the next call. `None` brings back the shipped kernels.
    """
    try:
        return _native.use_kernels(None if path is None else _open(path))
    except RuntimeError as error:
        raise ValueError(f"{path}: {error}") from None
