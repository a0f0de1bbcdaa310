"""An op as PyTorch's side sees it: a norm, with or without a residual, or an op file."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from normkiln import _native
from normkiln._entry import Operand
from normkiln._op_files import NORM_GRAPHS, OpFile

FLOATS = {1: torch.float32, 2: torch.float16, 3: torch.bfloat16, 4: torch.float64}  # by normkiln_dtype
DTYPES = FLOATS | {5: torch.int8, 6: torch.float8_e4m3fn, 7: torch.bool, 8: torch.float8_e8m0fnu}
_E8M0 = 8  # torch lets it require a gradient
CODES = {dtype: code for code, dtype in FLOATS.items()}

OPS: dict[str, "Op"] = {}  # by key
NAMES: dict[int, tuple[str, Any]] = {}  # by an entry's number: the name under which it is counted, and the entry


class Op:
    """`name` is for call_counts(). It may go `without` an output, and save tensors `in_place_of` others."""

    def __init__(
        self, file: OpFile, name: str, without: str = "", in_place_of: Mapping[str, str] | None = None
    ) -> None:
        self.name, self.graph, self.forward, self.backward = name, file.graph, file.forward, file.backward
        self.in_place_of, self.width_multiple = in_place_of or {}, file.width_multiple
        entries = [entry for entry in (file.backward, file.forward) if entry is not None]
        self.operands = {o.name: o for entry in entries for o in entry.inputs + entry.outputs}
        self.inputs = tuple(self.operands[name] for name in self.graph["inputs"])
        self.outputs = tuple(self.operands[name] for name in self.graph["outputs"] if name != without)
        # A norm's backward would have to compute these again.
        self.statistics = tuple(
            o for o in file.forward.outputs if o.kind == "row" and o.name not in self.graph["outputs"]
        )
        self.lacks_backward = ""  # or the error
        if not self.graph["backward"]:
            self.lacks_backward = f"normkiln: {file.name} has no backward, since it has an i8, f8e4m3 or e8m0 output"
        self.calls: dict[Any, Any] = {}
        # Torch's caches outlive the process, so this tells all that they depend on.
        described = repr((self.graph, [entry[1:] for entry in entries], without, in_place_of))
        self.key = f"{name} {hashlib.sha256(described.encode()).hexdigest()[:16]}"
        while self.key in OPS:  # the same op from another library
            self.key += "+"
        OPS[self.key] = self
        NAMES.update({entry.number: (name, entry) for entry in entries})

    def gradient_of(self, operand: Operand) -> str:
        return str(self.graph["gradients"][operand.name])

    def backward_graph(self, dtype: torch.dtype) -> Any:
        return self.graph["backward"][CODES[dtype] - 1]

    def read_by_backward(self, dtype: torch.dtype) -> list[Operand]:
        inputs = self.backward.inputs if self.backward else ()
        return [o for o in inputs if o.kind != "scalar" and o.used_in & 1 << CODES[dtype] - 1]

    def givers(self, dtype: torch.dtype) -> dict[str, Operand]:
        """For each input, the one whose gradient it gets. Elements that are only added to each other share one."""
        givers, first = {o.name: o for o in self.inputs}, dict[Any, Operand]()
        results = self.backward_graph(dtype)["results"] if self.backward else {}
        for o in self.inputs:
            if o.kind == "element" and self.gradient_of(o) in results:
                givers[o.name] = first.setdefault((results[self.gradient_of(o)][0], dtype_of(o, dtype)), o)
        return givers

    def sources(self) -> list[set[str]]:
        """For each output, the inputs that its gradient reaches."""
        found: list[set[str]] = []
        for fn, args, name in self.graph["forward"]["nodes"]:
            is_source = fn == "input" and self.operands[name].fixed_dtype != _E8M0
            found.append({name} if is_source else {name for a in args[2 * fn.startswith("if_") :] for name in found[a]})
        results = self.graph["forward"]["results"]
        return [set() if DTYPES.get(o.fixed_dtype) == torch.int8 else found[results[o.name][0]] for o in self.outputs]

    def shape_of(self, operand: Operand, x: torch.Tensor, rank: int) -> tuple[int, ...]:
        """Of an output."""
        if operand.kind == "group":
            return (*x.shape[:-rank], math.prod(x.shape[-rank:]) // self.width_multiple)
        return (*x.shape[:-rank], *[1] * rank) if operand.kind == "row" else tuple(x.shape)

    def misfit(self, inputs: Sequence[Any], rank: int) -> str | None:
        """What a kernel would refuse, where torch's operators would broadcast or promote."""
        x, first = inputs[0], self.inputs[0].name
        if x.dtype not in CODES:
            return f"{first} has dtype {x.dtype}; expected float32, float16, bfloat16 or float64"
        if not 1 <= rank <= x.dim():
            return f"normalized_rank is {rank}; expected 1 or more, and at most the rank of {tuple(x.shape)}"
        if self.width_multiple > 1 and (width := math.prod(x.shape[-rank:])) % self.width_multiple:
            return f"{first} has a width of {width}; expected a multiple of {self.width_multiple}"
        for operand, tensor in zip(self.inputs, inputs, strict=True):
            if operand.kind == "scalar" or tensor is None:
                continue
            if tensor.device != x.device:
                return f"{operand.name} is on {tensor.device}; expected {x.device}, like {first}"
            own = dtype_of(operand, x.dtype)
            if tensor.dtype != own and not (operand.rule == "either" and tensor.dtype == x.dtype):
                either = f"{x.dtype} or " if operand.rule == "either" and own != x.dtype else ""
                return f"{operand.name} has dtype {tensor.dtype}; expected {either}{own}"
            if operand.kind == "group":
                if tuple(tensor.shape) != (shape := self.shape_of(operand, x, rank)):
                    return f"{operand.name} has shape {tuple(tensor.shape)}; expected {shape}"
            elif not _fits(operand.kind, tensor.shape, x.shape, rank):
                whole = f"{first} {tuple(x.shape)}"
                expected = {
                    "element": f"that of {whole}",
                    "column": f"the last {rank} of the sizes of {whole}, behind any that broadcast",
                    "row": f"all but the last {rank} of the sizes of {whole}, or 1 in the place of any",
                }
                return f"{operand.name} has shape {tuple(tensor.shape)}; expected {expected[operand.kind]}"
        return None


def dtype_of(operand: Operand, dtype: torch.dtype) -> torch.dtype:
    if operand.rule == "op":
        return dtype
    return DTYPES.get(operand.fixed_dtype, torch.float64 if dtype == torch.float64 else torch.float32)


def _fits(kind: str, shape: torch.Size, whole: torch.Size, rank: int) -> bool:
    if kind == "element" or len(shape) > len(whole):
        return shape == whole
    leading = whole[:-rank]
    if kind == "column":
        return shape[-rank:] == whole[-rank:] and _broadcasts(shape, whole[len(whole) - len(shape) :])
    if len(shape) >= len(leading) and _broadcasts(shape, (*leading, *[1] * (len(shape) - len(leading)))):
        return True
    return _broadcasts(shape, [1] * len(shape)) or (len(shape) == 1 and shape[0] == math.prod(leading))


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return all([size == wanted or size == 1 for size, wanted in zip(shape, to, strict=True)])


def _norm(graph: str, name: str) -> Op:
    """Each has entries of its own, so that it is counted apart."""
    entries = [entry for entry in _native.norm_entries() if graph.endswith(entry[1])]
    return Op(OpFile(NORM_GRAPHS[graph], "", entries), name, in_place_of={"x": "sum"} if "add" in graph else None)


NORMS = {name: _norm(name, name) for name in NORM_GRAPHS} | {"layer_norm_2d": _norm("layer_norm", "layer_norm_2d")}
