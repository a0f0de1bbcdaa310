"""The values on which the function of @normkiln.op runs. Each remembers how it was made, and at which line."""

import inspect
import linecache
import math
import numbers
import os
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, NoReturn

KINDS = ("element", "group", "row", "scalar")  # a mix of them has the first; a column counts as an element
SUM, PRODUCT, SIGN, WHOLE = range(4)  # how tightly a spelling binds
_PACKAGE = os.path.dirname(__file__) + os.sep


class Origin(NamedTuple):
    file: str
    line: int

    def explain(self, problem: str) -> str:
        return f"{self.file}:{self.line}: {problem}\n    {linecache.getline(self.file, self.line).strip()}".rstrip()


def users_line() -> Origin:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno) if frame else Origin("?", 0)


def _refusal(problem: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError(problem)

    return refuse


def _operator(sign: str, binds: int, is_reversed: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(a: Any, b: Any) -> "Value":
        a, b = map(as_value, (b, a) if is_reversed else (a, b))
        return Value([(a, binds), f" {sign} ", (b, binds + 1)], binds)

    return apply


def _comparison(sign: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: Comparison([(a, SUM), f" {sign} ", (as_value(b), SUM)])


class _Symbol:
    __bool__ = _refusal("a formula cannot branch on a value, nor use Python's min or max; see normkiln.functions.where")
    __pow__ = __rpow__ = _refusal("a formula has no powers; write a product, such as v * v, or use sqrt or rsqrt")
    __getitem__ = _refusal("a formula cannot index a value; see rotate_half, rotate_pairs and the groups")
    __float__ = __array__ = _refusal("a formula's values are symbols; use the functions of normkiln.functions on them")
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a formula's values are symbols, and have no {name}; see normkiln.functions")


class Value(_Symbol):
    """Its spelling is text, and other values with how tightly each has to bind."""

    def __init__(self, spelling: list[Any], binds: int = WHOLE, kind: str = "") -> None:
        self.spelling, self.binds, self.origin = spelling, binds, users_line()
        self.parts: list[Value] = [part[0] for part in spelling if not isinstance(part, str)]
        self.kind: str = kind or min([part.kind for part in self.parts], key=KINDS.index, default="scalar")

    __add__, __radd__ = _operator("+", SUM), _operator("+", SUM, True)
    __sub__, __rsub__ = _operator("-", SUM), _operator("-", SUM, True)
    __mul__, __rmul__ = _operator("*", PRODUCT), _operator("*", PRODUCT, True)
    __truediv__, __rtruediv__ = _operator("/", PRODUCT), _operator("/", PRODUCT, True)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(["-", (self, WHOLE)], SIGN)

    def __abs__(self) -> "Value":
        return call("abs", self)


class _Unusable(_Symbol):
    """It stands in one place only, which `misuse` names."""

    misuse = ""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self.misuse)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __neg__ = __and__ = __or__ = __invert__ = _refuse


class Comparison(_Unusable):
    misuse = "a comparison stands only at the start of where(a < b, c, d), and only one"

    def __init__(self, spelling: list[Any]) -> None:
        self.spelling = spelling


class Cast(_Unusable):
    misuse = "cast() stands only around a result; to round a value on the way, use stored()"

    def __init__(self, value: Value, to: "str | Input") -> None:
        self.value, self.to, self.origin = value, to, users_line()


class Input(Value):
    """An annotation may add a dtype or a group's size, as in Element["bool"] and Group[32, "e8m0"]."""

    def __init__(self, name: str) -> None:
        self.name, self.declared, self.is_mask = name, type(self).__name__.lower(), False
        super().__init__([name], kind="element" if self.declared == "column" else self.declared)

    def __class_getitem__(cls, details: Any) -> Any:
        return Annotated[(cls, *(details if isinstance(details, tuple) else [details]))]


class Element(Input):
    """A tensor of the first input's shape."""


class Column(Input):
    """A tensor with a value for each column, which may differ along leading dimensions. A default makes it optional."""


class Group(Input):
    """A tensor with a value for each group of adjacent columns."""


class Row(Input):
    """A tensor with a value for each row."""


class Scalar(Input):
    pass


def as_value(value: Any) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(value, _Unusable):
        raise TypeError(value.misuse)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"a formula takes its inputs and numbers, but got a {type(value).__name__}; make that an input")
    if math.isnan(number := float(value)):
        raise ValueError("a formula cannot hold NaN")
    text = "(1 / 0)" if math.isinf(number) else repr(abs(number)).removesuffix(".0")
    return Value([f"-{text}"], SIGN) if math.copysign(1, number) < 0 else Value([text])


def call(name: str, *args: Any, kind: str = "") -> Value:
    """An argument that is a list is a spelling already."""
    spelling: list[Any] = [f"{name}("]
    for arg in args:
        spelling += [*(arg if type(arg) is list else [(as_value(arg), SUM)]), ", "]
    return Value([*spelling[:-1], ")"], kind=kind)
