"""The op files of the shipped library and of loaded ones, as far as NumPy and PyTorch treat them alike."""

import hashlib
import inspect
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from normkiln import _native
from normkiln._entry import Entry, Operand


class OpFile:
    def __init__(self, description: str, entries: Sequence[Any]) -> None:
        self.description = description
        self.forward, *backward = map(Entry.read, entries)
        self.backward = backward[0] if backward else None
        self.name = self.forward.op
        self.about: str = json.loads(description)["file"].get("about", "")


class _Required:
    """Stands for no default in a signature, where Python allows that only before the first default."""

    def __repr__(self) -> str:
        return "<required>"


class Function:
    """What a user calls. Its signature is data, so that no text of an op file ever becomes code."""

    def __init__(self, name: str, about: str, inputs: Sequence[Operand], options: Sequence[str], named: bool = False):
        self.__name__, self.__doc__ = name, about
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
        self.__signature__ = inspect.Signature(parameters)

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
        return getattr, (self.library, self.__name__)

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


SHIPPED = tuple(OpFile(*op) for op in _native.shipped_ops())
_loaded: dict[bytes, tuple[OpFile, ...]] = {}  # by the hash of a library's bytes


def _read_content(path: str | os.PathLike[str]) -> bytes:
    with Path(path).open("rb") as file:
        content = file.read(8)
        if content == b"!<arch>\n":
            raise ValueError(f"{path}: it is a static library; give normkiln-gen an --output that ends in .so")
        if content.startswith(b"\x7fELF\x02\x01"):  # 64 bits, and little-endian
            content += file.read()
    # Loading runs a library's code, so one that never names us is not even tried.
    if len(content) < 64 or b"normkiln_" not in content:
        raise ValueError(f"{path}: it is not a library that normkiln-gen wrote")
    # The loader would die of a file that is cut short. A linker writes the table of sections last.
    start, size, count = struct.unpack_from("<40xQ10xHH", content)
    if start + size * count > len(content):
        raise ValueError(f"{path}: it is cut short; generate it again")
    return content


def read_library(path: str | os.PathLike[str]) -> tuple[OpFile, ...]:
    content = _read_content(path)
    key = hashlib.sha256(content).digest()
    if key not in _loaded:
        try:
            _loaded[key] = tuple(OpFile(*op) for op in _native.load_ops(content))
        except RuntimeError as error:
            raise ValueError(f"{path}: {error}") from None
    return _loaded[key]


def use_kernels(path: str | os.PathLike[str] | None) -> list[str]:
    """Puts the tuned kernels of a shared library in front of the shipped ones, and returns their names.

    It holds for NumPy and PyTorch in the whole process, until the next call. `None` brings back the shipped kernels.
    """
    try:
        return _native.use_kernels(None if path is None else _read_content(path))
    except RuntimeError as error:
        raise ValueError(f"{path}: {error}") from None
