"""Runs a module's forward on other tensors, and refuses one whose results could not vouch for other inputs.

A forward that does a little smooth arithmetic within each row, and that asks for no value and no number of rows, is one
analytic function. If it agrees with a kernel on random inputs, it agrees on all.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normkiln.torch._patch.code import Reach, Unproved

_FUSED = {"native_layer_norm", "_fused_rms_norm"}
_REDUCTIONS = {*"mean sum var var_mean std linalg_vector_norm".split(), *_FUSED}
_ROOTS = {*"sqrt rsqrt pow std linalg_vector_norm".split(), *_FUSED}
_ARITHMETIC = {*"add sub rsub mul div neg addcmul square reciprocal silu sigmoid".split(), *_REDUCTIONS, *_ROOTS}
_MOVES = """scalar_tensor lift_fresh _to_copy clone detach alias view _unsafe_view permute transpose t ones_like
    unsqueeze expand promote_types""".split()
_MOST_ARITHMETIC = 24
# What it may ask of a tensor. The kind of a call settles each answer.
_QUESTIONS = """dtype device is_cpu is_cuda itemsize element_size is_floating_point promote_types result_type ndim
    dim shape size numel is_contiguous""".split()
_BY_ROWS = "it depends on the number of rows"
_VIEWS = ("view", "reshape", "expand", "unflatten")


class _FreeSize:
    """A size that differs from call to call. It may shape a view, and nothing else."""

    def __init__(self, size: int, trace: "Trace") -> None:
        self.size, self._trace = size, trace

    def _refuse(self, *_: object) -> NoReturn:
        self._trace.refuse(_BY_ROWS)

    __lt__ = __le__ = __gt__ = __ge__ = __float__ = __hash__ = __bool__ = __format__ = __str__ = _refuse

    def __index__(self) -> int:
        self._trace.gave_a_size = True  # torch asks before a mode sees the view
        return self.size

    def __eq__(self, other: object) -> bool:
        return self.size == other.size if isinstance(other, _FreeSize) else self._refuse()

    def __mul__(self, other: Any) -> "_FreeSize":
        return _FreeSize(self.size * (other.size if type(other) is _FreeSize else operator.index(other)), self._trace)

    __rmul__ = __mul__


class _Questions(TorchFunctionMode):
    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = trace

    def _marked(self, size: int) -> Any:
        return _FreeSize(size, self._trace) if any(size % prime == 0 for prime in self._trace.free) else size

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_attribute else function.__name__
        if name in _VIEWS and _FreeSize in map(type, tree_leaves(args)):
            args, self._trace.gave_a_size = tree_map_only(_FreeSize, lambda free: free.size, args), False
        if self._trace.gave_a_size:
            self._trace.refuse(_BY_ROWS)
        if name == "__getitem__":  # which drops a slice that is longer than the probe
            parts = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(part, slice) and part != slice(None) for part in parts):
                self._trace.refuse("it calls aten::slice")
        result = function(*args, **kwargs or {})
        if name in ("shape", "size", "numel"):
            return tuple(map(self._marked, result)) if isinstance(result, torch.Size) else self._marked(result)
        gives_tensors = all(isinstance(part, Tensor) for part in (result if type(result) is tuple else [result]))
        if name not in _QUESTIONS and (
            is_attribute or not gives_tensors or name.startswith(("detach", "requires_grad"))
        ):
            self._trace.refuse(f"it uses a tensor's {name}")
        return result


class Trace(TorchDispatchMode):
    """What a forward did on sizes of which the `free` ones are primes. Any other operator ends it before it runs."""

    def __init__(self, free: Sequence[int], has_f64: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.free, self._has_f64 = free, has_f64
        self.operators: list[str] = []
        self.added: list[float] = []
        self.factors: list[float] = []
        self.used: set[int] = set()  # the tensors' id()
        self.reason = ""  # torch may turn the exception into another
        self.gave_a_size = self._mixes_rows = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    def refuse(self, reason: str) -> NoReturn:
        self.reason = self.reason or reason
        raise Unproved(reason)

    @property
    def normalises(self) -> bool:
        return all(kind.intersection(self.operators) for kind in (_REDUCTIONS, _ROOTS))

    @property
    def arithmetic(self) -> list[str]:
        return [name for name in self.operators if name in _ARITHMETIC]

    def has_room_to_hide(self, is_gated: bool) -> bool:
        """Whether it could hold a term that is too small for a probe to see, a smooth switch, or a sum over rows."""
        factors = [abs(factor) for factor in self.factors if factor not in (1, -1)]
        return (
            self._mixes_rows
            or len(self.arithmetic) > _MOST_ARITHMETIC
            or sum(name in ("sigmoid", "silu") for name in self.operators) > is_gated
            or sum(number not in (0, 1) for number in self.added) > 1
            or len(factors) > 2
            or not 2**-20 <= math.prod(min(factor, 1 / factor) if factor else 0 for factor in factors)
        )

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.removesuffix("_")
        is_whole_slice = name == "slice" and args[2:3] in ((), (0,)) and all(end >= 1 << 62 for end in args[3:])
        is_high_power = name == "pow" and (isinstance(args[1], Tensor) or args[1] not in (2, 0.5, -0.5, -1))
        if is_high_power or not (is_whole_slice or name in _ARITHMETIC or name in _MOVES):
            self.refuse("it branches on a value" if name == "_local_scalar_dense" else f"it calls aten::{name}")
        self.operators.append(name)
        self.used.update(map(id, args))
        numbers = [float(a) for a in args if isinstance(a, (float, int)) or (isinstance(a, Tensor) and a.dim() == 0)]
        self.added += numbers if name in ("add", "sub", "rsub", *_FUSED) else []
        self.factors += numbers if name in ("mul", "div") else []
        self.factors += [value for key, value in (kwargs or {}).items() if key in ("alpha", "value")]
        result = function(*args, **kwargs or {})
        first = result[0] if type(result) is tuple else result
        self._mixes_rows |= name in _REDUCTIONS and first.numel() % math.prod(self.free) != 0
        if getattr(first, "dtype", None) == torch.float64 and first.dim() and not self._has_f64:
            self.refuse("it computes in f64, which has a wider range than a kernel's f32")
        return result


def run_twin(module: nn.Module, tensors: Mapping[str, Tensor], inputs: Sequence[Any], trace: Trace) -> Tensor:
    """The forward of a module like this one, with other tensors."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | dict(tensors))
    given = [t for t in (*inputs, *tensors.values()) if t is not None]
    versions = [t._version for t in given]
    try:
        with trace, _Questions(trace):
            result = type(twin).forward(twin, *inputs)
    except Exception as error:
        if not trace.reason:
            raise Unproved(f"it raised {type(error).__name__} on probe inputs", Reach.RAISED) from error
    if trace.reason or trace.gave_a_size or [t._version for t in given] != versions:
        raise Unproved(trace.reason or (_BY_ROWS if trace.gave_a_size else "it changes its input or its own tensors"))
    if type(result) is not Tensor:
        raise Unproved("its result is not one tensor")
    return result
