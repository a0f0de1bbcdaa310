"""The functions that a formula under @normkiln.op may call. docs/ops.md describes them."""

import math
from typing import TypeAlias

from normkiln._symbols import SUM, Cast, Comparison, Input, Value, as_value, call

_Operand: TypeAlias = Value | float


def _dtype(like: object) -> str | Input:
    if isinstance(like, Input) or (isinstance(like, str) and like.isascii() and like.isalnum()):
        return like
    raise TypeError('expected one of the op\'s inputs, or the name of a dtype, such as "bf16"')


def cast(v: _Operand, like: str | Input) -> Cast:
    """Around a result, gives that output a dtype, or that of an input."""
    return Cast(as_value(v), _dtype(like))


def stored(v: _Operand, like: str | Input | None = None) -> Value:
    """Rounds to the op's dtype, to the one that is named, or to that of an input."""
    if like is None:
        return call("stored", v)
    return call("stored", v, [to if isinstance(to := _dtype(like), str) else (to, SUM)], kind=as_value(v).kind)


def where(condition: Comparison | Value, then: _Operand, otherwise: _Operand) -> Value:
    """The condition is one comparison, or an input that is a mask. The other branch adds nothing to a gradient."""
    if not isinstance(condition, (Comparison, Input)):
        raise TypeError("where() takes a comparison first, as in where(a < b, c, d)")
    if isinstance(condition, Input):
        condition.is_mask = True
    return call("where", (condition if isinstance(condition, Comparison) else condition != 0).spelling, then, otherwise)


def layer_norm(v: _Operand, eps: _Operand) -> Value:
    return call("layer_norm", v, eps, kind="element")


def rms_norm(v: _Operand, eps: _Operand) -> Value:
    return call("rms_norm", v, eps, kind="element")


def group_sum(v: _Operand, size: int) -> Value:
    return call("group_sum", v, size, kind="group")


def group_max(v: _Operand, size: int) -> Value:
    return call("group_max", v, size, kind="group")


def fma(a: _Operand, b: _Operand, c: _Operand) -> Value:
    return call("fma", a, b, c)


def clamp(v: _Operand, low: _Operand | None = None, high: _Operand | None = None) -> Value:
    return call("clamp", v, -math.inf if low is None else low, math.inf if high is None else high)


def min(a: _Operand, b: _Operand) -> Value:
    return call("min", a, b)


def max(a: _Operand, b: _Operand) -> Value:
    return call("max", a, b)


class _Unary:
    def __init__(self, name: str, kind: str = "") -> None:
        self.__name__, self._kind = name, kind

    def __call__(self, v: _Operand) -> Value:
        return call(self.__name__, v, kind=self._kind)

    def __repr__(self) -> str:
        return f"<normkiln function {self.__name__}(v)>"


row_sum, row_mean, row_max = (_Unary(name, "row") for name in ("row_sum", "row_mean", "row_max"))
rotate_half, rotate_pairs = (_Unary(name, "element") for name in ("rotate_half", "rotate_pairs"))
abs, relu, sqrt, rsqrt, pow2_ceil = map(_Unary, ("abs", "relu", "sqrt", "rsqrt", "pow2_ceil"))
exp, log, tanh, sigmoid = map(_Unary, ("exp", "log", "tanh", "sigmoid"))
silu, gelu, gelu_tanh = map(_Unary, ("silu", "gelu", "gelu_tanh"))
