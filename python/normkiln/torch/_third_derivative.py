"""Torch's second derivative of LayerNorm takes the saved mean and rstd for constants, so its third is silently wrong.

Its graphs stay as they are until that second derivative is computed with a graph of its own. A hook then replaces it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normkiln.torch._call import fallbacks, formula
from normkiln.torch._call.op import NORMS
from normkiln.torch._internals import LIBRARY, is_in_torch_func

Gradients = tuple[Tensor | None, ...]
_functorch = torch._C._functorch
_DIFFERENTIATING = _functorch.TransformType.Grad, _functorch.TransformType.Jvp


def mend(_: object = None) -> None:
    """Acts on the running node, if that is the backward of torch's LayerNorm and makes a graph."""
    if torch.is_grad_enabled():
        node = torch._C._current_autograd_node()
        if node is not None and node.name() == "NativeLayerNormBackward0":
            node.register_hook(_after_first)


# Our kernel of that backward calls this.
LIBRARY.define("mend_third_derivative() -> ()")
LIBRARY.impl("mend_third_derivative", mend, "CompositeImplicitAutograd")


def _levels(tensor: Tensor) -> list[Tensor]:
    """It, and what it wraps for torch.func."""
    is_wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return [tensor, *_levels(_functorch.get_unwrapped(tensor))] if is_wrapped else [tensor]


def _after_first(gradients: Gradients, _: Gradients) -> None:
    for node in {level.grad_fn for gradient in gradients if gradient is not None for level in _levels(gradient)}:
        if node is not None and node.name() == "NativeLayerNormBackwardBackward0":
            node.register_hook(_after_second)


def _after_second(gradients: Gradients, arriving: Gradients) -> Gradients | None:
    places = [i for i, gradient in enumerate(arriving) if gradient is not None]
    if not places or not (torch.is_grad_enabled() or forward_ad._current_level >= 0):
        return None
    node: Any = torch._C._current_autograd_node()
    shape, rstd = list(node._saved_normalized_shape), node._saved_rstd
    dims = list(range(-len(shape), 0))

    def first(dy: Tensor, x: Tensor, weight: Any) -> list[Tensor]:
        wide = torch.promote_types(x.dtype, torch.float32)
        dy, x = dy.to(wide), x.to(wide)
        centred = x - x.mean(dims, keepdim=True)
        variance = centred.square().mean(dims, keepdim=True)
        scale = rstd * (1 + rstd.to(wide).square() * (variance - variance.detach())).rsqrt()  # eps was not saved
        xhat, g = centred * scale, dy if weight is None else dy * weight
        dx = (g - g.mean(dims, keepdim=True) - xhat * (g * xhat).mean(dims, keepdim=True)) * scale
        results = dx, (dy * xhat).sum_to_size(shape), dy.sum_to_size(shape)
        return [results[i] + 0 * variance.sum() for i in places]  # so each has a graph, whichever input is wanted

    saved, makes_graph = (node._saved_grad_out, node._saved_input, node._saved_weight), torch.is_grad_enabled()
    with torch.enable_grad():  # views, since one input may be another, or depend on it
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in saved]
        results = first(*inputs)
    sources = {i: t for i, t in zip((0, 1, 4), inputs, strict=True) if gradients[i] is not None}
    given: list[Any] = [arriving[i] for i in places]
    if not sources:
        return None
    found = torch.autograd.grad(results, [*sources.values()], given, create_graph=makes_graph, allow_unused=True)
    return tuple(map(dict(zip(sources, found, strict=True)).get, range(len(gradients))))


def layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    """Torch's own, with a third derivative that is right."""
    if is_in_torch_func() and x.shape[-len(shape) :] == shape:
        return formula.forward(NORMS["layer_norm"], len(shape), x, weight, bias, eps)
    y = torch.layer_norm(x, shape, weight, bias, eps)
    if not torch.compiler.is_compiling() and type(y) is torch.Tensor and y.grad_fn is not None:
        y.register_hook(mend)
    return y


def small_layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    """The same for an eager call that trains, and that is to take no longer than torch's module does."""
    fallbacks.counts[fallbacks.SMALL] += 1
    y: Any = torch.layer_norm(x, shape, weight, bias, eps)
    y._backward_hooks = {0: mend}  # a third of the time of register_hook()
    y.grad_fn._register_hook_dict(y)
    y._backward_hooks = None
    return y  # type: ignore[no-any-return]


def _under_transforms(stock: Any, keys: Any, x: Tensor, shape: list[int], *rest: Any) -> Any:
    """aten::layer_norm under torch.func, whose vmap hides nodes from hooks, and whose forward mode has none."""
    depth = sum(level.key() in _DIFFERENTIATING for level in _functorch.get_interpreter_stack() or ())
    y = stock.call_boxed(keys, x, shape, *rest)
    is_traced = torch._C._len_torch_dispatch_stack() > 0
    if depth < 2 or (depth == 2 and (is_traced or not _levels(y)[-1].requires_grad)):
        return y
    weight, bias, eps = (*rest, *(None, None, 1e-5)[len(rest) :])[:3]
    return formula.forward(NORMS["layer_norm"], len(shape), x, weight, bias, eps)


def register(library: torch.library.Library) -> None:
    """Covers the cases that never reach our kernel of the backward, with kernels that other calls do not meet."""

    def cover(name: str, key: str, kernel: Any) -> None:
        stock = torch.library.get_kernel(f"aten::{name}", key)
        library.impl(name, functools.partial(kernel, stock), key, with_keyset=True, allow_override=True)

    def backward(stock: Any, *arguments: Any) -> Any:
        mend()
        return stock.call_boxed(*arguments)

    @functools.cache
    def cover_backward() -> None:  # on dual tensors, torch's autograd takes it apart
        cover("native_layer_norm_backward", "AutogradCPU", backward)

    def make_dual(stock: Any, *arguments: Any) -> Any:
        cover_backward()
        return stock.call_boxed(*arguments)

    cover("layer_norm", "FuncTorchDynamicLayerFrontMode", _under_transforms)
    cover("_make_dual", "AutogradCPU", make_dual)
