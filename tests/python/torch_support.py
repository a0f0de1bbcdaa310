import contextlib
import functools

import torch

import normkiln.torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")


@contextlib.contextmanager
def counting():
    """Gives a dict that, after the block, holds the kernels that ran in it."""
    before, ran = normkiln.torch.call_counts(), {}
    yield ran
    ran.update({name: n - before[name] for name, n in normkiln.torch.call_counts().items() if n > before[name]})


@contextlib.contextmanager
def running(*kernels):
    """Enables our kernels, and checks that these ran and no others."""
    with normkiln.torch.enable(), counting() as ran:
        yield
    assert set(ran) == set(kernels)


@contextlib.contextmanager
def autocast_as_on_cuda():
    """The CPU's autocast, with the rule that a GPU's has for the norms."""

    def widened(operator, *args):
        with torch.autocast("cpu", enabled=False):
            return operator(*(a.float() if isinstance(a, torch.Tensor) else a for a in args))

    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu"):
        for name in ("layer_norm", "rms_norm"):
            library.impl(name, functools.partial(widened, getattr(torch.ops.aten, name).default), "AutocastCPU")
        yield


def both(name):
    return f"{name}_forward", f"{name}_backward"


def layout(tensor):
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype, tensor.shape, strides


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def outputs_and_gradients(function, *inputs, parameters=()):
    """The gradients that arrive are random, but the same in every call and dtype."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(0)
    arriving = [(torch.randint(-64, 64, y.shape, generator=generator) / 32).to(y.dtype) for y in outputs]
    return *outputs, *torch.autograd.grad(outputs, [*inputs, *parameters], arriving)
