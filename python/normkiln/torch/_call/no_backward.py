"""Makes a backward raise when it reaches an output of an op that has none."""

from typing import Any

import torch
from torch import Tensor

from normkiln.torch._internals import LIBRARY, is_captured


def _raise_unless_zero(gradient: Tensor, message: str) -> Tensor:
    if gradient.float().any():  # a compiled graph hands in zeros for an output that the loss does not use
        raise RuntimeError(message)
    return gradient.new_zeros((), dtype=torch.float32)


# As an operator it raises when a backward runs, and not when torch.compile traces one that may never run.
LIBRARY.define("no_backward(Tensor gradient, str message) -> Tensor")
LIBRARY.impl("no_backward", _raise_unless_zero, "CompositeExplicitAutograd")
torch.library.register_fake("normkiln::no_backward", lambda g, _: g.new_empty((), dtype=torch.float32), lib=LIBRARY)


def refuse(gradient: Tensor, message: str) -> Tensor:
    """For a backward. If it does not raise, it gives a zero that the inputs' gradients have to depend on."""
    zero: Tensor = torch.ops.normkiln.no_backward(gradient, message)
    return zero


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor, message: str) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return refuse(gradient, ctx.message).to(gradient.dtype).expand_as(gradient), None


class _Eager(_Traced):
    """Dynamo takes no function that has a rule for forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        raise RuntimeError(ctx.message)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0].clone()


def without_backward(value: Tensor, message: str) -> Tensor:
    """A copy of the value."""
    if isinstance(value, torch.fx.Proxy) or is_captured():
        # A saved graph has only torch's operators. This one gives its second argument at zero, and has no derivative.
        return torch.heaviside(torch.zeros_like(value), value)
    copy: Tensor = (_Traced if torch.compiler.is_dynamo_compiling() else _Eager).apply(value, message)
    return copy
