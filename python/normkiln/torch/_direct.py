"""Norms in eager mode. Their kernels go round torch's dispatcher, so no tracer, transform or mode may be active."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from normkiln import _native
from normkiln._call import ENTRIES
from normkiln._entry import Entry
from normkiln._op_files import SHIPPED
from normkiln.torch._layouts import Order, allocate
from normkiln.torch._library import FORMS, PLAIN
from normkiln.torch._normalise import normalise

Gradients = tuple[Tensor | None, ...]

# What is passed to every kernel, in this order.
_FORWARD = ("x", "residual gate", "weight", "bias", "eps", "y", "sum", "mean", "rstd")
_BACKWARD = ("x", "gate", "weight", "bias", "eps", "mean", "rstd", "dy", "dsum", "dx", "dgate", "dweight", "dbias")
_OPS = {op.name: op for op in SHIPPED}

_Key = torch.DispatchKey
_UNUSUAL_KEYS = ~(torch.DispatchKeySet(_Key.BackendSelect) | torch.DispatchKeySet(_Key.ADInplaceOrView)).raw_repr()
_keys_of_thread = torch._C._dispatch_tls_local_include_set


class Refused(RuntimeError):
    """No kernel takes these tensors."""


def is_eager() -> bool:
    """Each tracer, transform and dispatch mode adds a key to those of its thread. Dynamo cannot trace this."""
    return not _keys_of_thread().raw_repr() & _UNUSUAL_KEYS and forward_ad._current_level < 0


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values."""
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())


def _bind(entry: Entry | None, form: str, names: tuple[str, ...]) -> tuple[int, int, bytes] | None:
    if entry is None:
        return None
    own = [operand.name for operand in entry.inputs + entry.outputs]
    places = [next((own.index(name) for name in either.split() if name in own), len(own)) for either in names]
    return entry.number, FORMS.index(form) if form in FORMS else len(FORMS), bytes(places)


class Kernel:
    """Both passes of a norm or a shipped op, and what its derivatives depend on. Roundings are not among that."""

    def __init__(self, op: str, *, form: str = "", offset: int = 0, gate: str = "") -> None:
        self.name, self.offset, self.gate = op, offset, gate  # a gate comes "before" or "after"
        self.centres, self.adds = "layer_norm" in op, form.startswith("add_")
        self.is_norm = (op, "forward") in ENTRIES
        passes: tuple[Entry | None, Entry | None] = None, None  # a narrowed build may lack an op
        if self.is_norm:
            passes = ENTRIES[op, "forward"], ENTRIES[op, "backward"]
        elif op in _OPS:
            passes = _OPS[op].forward, _OPS[op].backward
        self.forward, self.backward = _bind(passes[0], form or op, _FORWARD), _bind(passes[1], form or op, _BACKWARD)

    def formula(self, rank: int, eps: float, x: Tensor, gate: Any, weight: Any, bias: Any) -> Tensor:
        """In operators whose derivatives of every order are right."""
        dims, v = list(range(-rank, 0)), x.to(torch.promote_types(x.dtype, torch.float32))
        if self.gate == "before":
            v = v * functional.silu(gate.to(v.dtype))
        v = normalise(v, dims, eps, self.centres)[0]
        if weight is not None:
            v = v * (weight.to(v.dtype) + self.offset)
        if bias is not None:
            v = v + bias
        return (v * functional.silu(gate.to(v.dtype)) if self.gate == "after" else v).to(x.dtype)


LAYER_NORM, RMS_NORM = Kernel("layer_norm"), Kernel("rms_norm")


class Views(NamedTuple):
    """How a kernel has to see the tensors of a norm that is not simply over the last dimensions."""

    of_element: Callable[[Tensor], Tensor]
    of_column: Callable[[Tensor], Tensor]

    def __call__(self, elements: Gradients, columns: Gradients) -> list[Any]:
        element, column = self
        return [t if t is None else element(t) for t in elements] + [t if t is None else column(t) for t in columns]


class Norm:
    """One way to call a kernel. Its `other` is a residual or a gate."""

    __slots__ = ("eps", "keeps_statistics", "kernel", "order", "rank", "views")

    def __init__(
        self,
        kernel: Kernel,
        rank: int,
        eps: float,
        order: Order = None,
        views: Views | None = None,
        keeps_statistics: bool = True,
    ) -> None:
        self.kernel, self.rank, self.eps, self.order, self.views = kernel, rank, eps, order, views
        self.keeps_statistics = keeps_statistics and kernel.is_norm

    def run(self, x: Tensor, other: Any, weight: Any, bias: Any, wants_gradient: bool) -> Any:
        """Returns y, or y and the sum."""
        return _Autograd.apply(self, x, other, weight, bias) if wants_gradient else self.forward(x, other, weight, bias)

    def forward(self, x: Any, other: Any, weight: Any, bias: Any, statistics: list[Any] | None = None) -> Any:
        """It puts mean and rstd into `statistics`."""
        kernel, order = self.kernel, self.order
        y = torch.empty_like(x) if order is None and x.is_contiguous() else allocate(x, order)
        total, seen = torch.empty_like(y) if kernel.adds else None, y
        if self.views is not None:
            x, other, seen, weight, bias = self.views((x, other, y), (weight, bias))
        mean = rstd = None
        if statistics is not None:  # after y, as in torch, or malloc would give y's pages back each time
            rstd = x.new_empty(x.shape[: -self.rank].numel(), dtype=torch.promote_types(x.dtype, torch.float32))
            mean = torch.empty_like(rstd) if kernel.centres else None
            statistics[:] = mean, rstd
        if kernel.forward is None:
            raise Refused(f"normkiln: this library was built without {kernel.name}")
        why = _native.run_on_tensors(
            *kernel.forward, self.rank, x, other, weight, bias, self.eps, seen, total, mean, rstd
        )
        if why is not None:
            raise Refused(f"normkiln: {why}")
        return y if total is None else (y, total)

    def new_gradients(self, inputs: Gradients, wanted: tuple[bool, ...], dy: Tensor) -> Gradients:
        pairs = zip(inputs, wanted, strict=True)
        return tuple([torch.empty_like(t) if t is not None and is_wanted else None for t, is_wanted in pairs])

    def formula(self, *inputs: Any) -> Tensor:
        """Its result is y as the kernel sees it."""
        seen = inputs if self.views is None else self.views(inputs[:2], inputs[2:])
        return self.kernel.formula(self.rank, self.eps, *seen)


def wants_gradient(x: Tensor, other: Any, weight: Any, bias: Any) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (other is not None and other.requires_grad)
    )


def is_too_small_to_train(x: Tensor, width: int) -> bool:
    """Whether torch's own autograd of LayerNorm is ahead of any that runs in Python. A row costs torch 96 elements."""
    return x.numel() * (width + 96) < width << 16


def differentiate(
    function: Callable[..., Any], inputs: Gradients, wanted: tuple[bool, ...], arriving: Any
) -> Gradients:
    """The gradients of `function`, which have a graph if the running backward makes one."""
    makes_graph = torch.is_grad_enabled()
    with torch.enable_grad():  # one input may be another, or depend on it
        own = [t.view_as(t) if t is not None and is_wanted else t for t, is_wanted in zip(inputs, wanted, strict=True)]
        results = function(*own)
    sources = [t for t, is_wanted in zip(own, wanted, strict=True) if t is not None and is_wanted]
    found = iter(torch.autograd.grad(results, sources, arriving, create_graph=makes_graph, allow_unused=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, other: Any, weight: Any, bias: Any) -> Any:
        ctx.norm, statistics = norm, [None, None]
        result = norm.forward(x, other, weight, bias, statistics if norm.keeps_statistics else None)
        if norm.kernel.adds:
            ctx.set_materialize_grads(False)
            if not (x.requires_grad or other.requires_grad):
                ctx.mark_non_differentiable(result[1])
            x, other = result[1], None
        ctx.save_for_backward(x, other, weight, bias, *statistics)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Any, dsum: Any = None) -> Gradients:
        norm, wanted = ctx.norm, ctx.needs_input_grad[1:]
        adds = norm.kernel.adds
        if dy is None:
            return None, dsum, dsum, None, None
        if adds:
            wanted = wanted[0] or wanted[1], False, *wanted[2:]
        *inputs, mean, rstd = ctx.saved_tensors
        gradients = _run_backward(norm, tuple(inputs), wanted, mean, rstd, dy, dsum)
        if gradients is None:
            seen = dy if norm.views is None else norm.views.of_element(dy)
            dx, *rest = differentiate(norm.formula, tuple(inputs), wanted, seen)
            gradients = dx if dx is None or dsum is None else dx + dsum, *rest
        return (None, gradients[0], gradients[0], *gradients[2:]) if adds else (None, *gradients)


def _run_backward(
    norm: Norm, inputs: Gradients, wanted: tuple[bool, ...], mean: Any, rstd: Any, dy: Any, dsum: Any
) -> Gradients | None:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not is_eager() or norm.kernel.backward is None:
        return None
    if not is_plain(dy) or (dsum is not None and not is_plain(dsum)):
        return None
    gradients = norm.new_gradients(inputs, wanted, dy)
    (x, gate, weight, bias), (dx, dgate, dweight, dbias) = inputs, gradients
    if norm.views is not None:
        seen = norm.views((x, gate, dy, dx, dgate), (weight, bias, dweight, dbias))
        x, gate, dy, dx, dgate, weight, bias, dweight, dbias = seen
    operands = x, gate, weight, bias, norm.eps, mean, rstd, dy, dsum, dx, dgate, dweight, dbias
    return gradients if _native.run_on_tensors(*norm.kernel.backward, norm.rank, *operands) is None else None
