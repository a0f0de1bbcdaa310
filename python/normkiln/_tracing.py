"""Runs a function on symbols, and writes what it computes as an op file."""

import collections
import inspect
import itertools
import json
import numbers
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from normkiln._symbols import SUM, WHOLE, Cast, Column, Input, Origin, Scalar, Value, as_value

_LONGEST_PART = 100  # characters; a longer one gets a line of its own


class _Text(typing.NamedTuple):
    text: str
    binds: int
    origins: list[Origin]  # of each character


def _in_order(results: Sequence[Value]) -> list[Value]:
    """Each value behind its parts. A long sum is too deep for recursion."""
    ordered: dict[int, Value] = {}
    waiting = [*reversed(results)]
    while waiting:
        if missing := [part for part in reversed(waiting[-1].parts) if id(part) not in ordered]:
            waiting += missing
        else:
            value = waiting.pop()
            ordered[id(value)] = value
    return [*ordered.values()]


class Traced:
    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        """`scope` has the local names that an annotation in quotes may use."""
        self.name, self._about = function.__name__, " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        self._origin = Origin(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.signature = inspect.signature(function, locals=scope, eval_str=True)
        self.inputs: dict[str, dict[str, Any]] = {}  # as the file declares them
        symbols = {name: self._declare(parameter) for name, parameter in self.signature.parameters.items()}
        if not symbols or self.inputs[next(iter(symbols))]["kind"] != "element":
            raise TypeError(self._origin.explain("the first input gives a call its shape, so it has to be an Element"))
        self._symbols = symbols
        bound = inspect.BoundArguments(self.signature, collections.OrderedDict(symbols))
        returned = function(*bound.args, **bound.kwargs)
        if not isinstance(returned, dict):
            returned = {next(name for i in itertools.count() if (name := f"y{i or ''}") not in symbols): returned}
        self._outputs: dict[str, dict[str, Any]] = {}
        self._output_origins: dict[str, Origin] = {}
        self._likes: set[str] = set()  # the inputs that a cast or a stored names
        self._lines: list[_Text] = []
        self._write({name: self._result(name, value) for name, value in returned.items()})

    def _declare(self, parameter: inspect.Parameter) -> Input:
        name, default = parameter.name, parameter.default
        kind, *details = typing.get_args(parameter.annotation) or [parameter.annotation]
        kind = Scalar if kind is float else kind
        is_single = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not (is_single and isinstance(kind, type) and issubclass(kind, Input) and type(None) not in details):
            raise TypeError(self._origin.explain(f"annotate {name} as one Element, Column, Group, Row or float"))
        symbol: Input = kind(name)
        self.inputs[name] = {"kind": symbol.declared, **{"dtype" if type(d) is str else "size": d for d in details}}
        if default is not parameter.empty and not (kind in (Column, Scalar) and isinstance(default, numbers.Real)):
            raise TypeError(self._origin.explain(f"{name}: a default is a number, and only for a Column or a float"))
        if default is not parameter.empty and kind is Column:
            self.inputs[name]["default"] = float(default)
        return symbol

    def _result(self, name: object, result: Any) -> Value:
        if not isinstance(name, str) or not isinstance(result, (Value, Cast, numbers.Real)):
            problem = f"expected one value, or a dict of them by name, but got a {type(result).__name__}"
            raise TypeError(self._origin.explain(problem))
        value, to = (result.value, result.to) if isinstance(result, Cast) else (as_value(result), None)
        self._output_origins[name] = (result if isinstance(result, Cast) else value).origin
        self._outputs[name] = {"kind": "row" if value.kind == "scalar" else value.kind}
        if isinstance(to, Input) and value.kind != "element":
            problem = 'only an element is cast like an input; name a dtype, such as "f16"'
            raise TypeError(self._output_origins[name].explain(problem))
        if isinstance(to, Input):
            self._likes.add(to.name)
        if to is not None:
            self._outputs[name] |= {"like": to.name} if isinstance(to, Input) else {"dtype": to}
        return value

    def _write(self, results: Mapping[str, Value]) -> None:
        values = _in_order([*results.values()])
        uses = collections.Counter([id(part) for value in values for part in value.parts])
        free = (name for i in itertools.count(1) if (name := f"v{i}") not in self.inputs and name not in results)
        texts: dict[int, _Text] = {}
        for value in values:
            text, origins = "", list[Origin]()
            for part in value.spelling:
                own = _Text(part, WHOLE, [value.origin] * len(part)) if isinstance(part, str) else texts[id(part[0])]
                if not isinstance(part, str) and own.binds < part[1]:
                    own = _Text(f"({own.text})", WHOLE, [value.origin, *own.origins, value.origin])
                text += own.text
                origins += own.origins if isinstance(part, str) or part[0].parts else [value.origin] * len(own.text)
            if value.spelling[0] == "stored(" and len(value.parts) == 2:
                self._likes.add(value.parts[1].spelling[0])
            elif value.spelling[0] == "stored(" and len(value.spelling) > 3 and value.spelling[3] in self.inputs:
                raise TypeError(value.origin.explain(f'"{value.spelling[3]}" is also an input\'s name; rename that'))
            texts[id(value)] = _Text(text, value.binds, origins)
            names = [name for name, result in results.items() if result is value]
            needs_line = value.parts and (uses[id(value)] > 1 or len(text) > _LONGEST_PART)
            for name in names or ([next(free)] if needs_line else []):
                own = texts[id(value)]
                self._lines.append(_Text(f"{name} = {own.text}", SUM, [value.origin] * (len(name) + 3) + own.origins))
                if not isinstance(value, Input):
                    texts[id(value)] = _Text(name, WHOLE, [value.origin] * len(name))

    def text(self, dtypes: Mapping[str, str] | None = None) -> str:
        """With the `dtypes` of one call's inputs, or else with "either" and "bool" where the formula implies them."""
        if dtypes is None:
            later = [name for name in [*self.inputs][1:] if self.inputs[name]["kind"] == "element"]
            dtypes = {name: "either" for name in later if name in self._likes}
            dtypes |= {name: "bool" for name in later if self._symbols[name].is_mask}
        inputs = {name: ({"dtype": dtypes[name]} if name in dtypes else {}) | o for name, o in self.inputs.items()}
        file = {"version": 1, "name": self.name, "about": self._about, "inputs": _short(inputs)}
        file |= {"formula": [line.text for line in self._lines], "outputs": _short(self._outputs)}
        return json.dumps(file, indent=2) + "\n"

    def explain(self, message: str) -> str:
        """Takes the compiler's message on the op file, and puts the line of Python in the place of the file's."""
        if found := re.match(r"formula\[(\d+)\], column (\d+): (.*)", message, re.DOTALL):
            origins = self._lines[int(found[1])].origins
            return origins[min(int(found[2]), len(origins)) - 1].explain(found[3])
        message = message.replace('{"kind": "group", "size": 128}', "Group[128]")
        output = re.match(r"outputs\.(\w+)", message)
        return self._output_origins.get(output[1] if output else "", self._origin).explain(message)


def _short(operands: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: o["kind"] if len(o) == 1 else {"kind": o["kind"], **o} for name, o in operands.items()}
