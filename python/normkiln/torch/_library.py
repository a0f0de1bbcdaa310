"""Connects the native module to the torch that is installed, and holds the operators of the namespace normkiln."""

import os
from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

from normkiln import _native

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
    raise ImportError(f"normkiln.torch needs torch 2.10 or later, but this is {torch.__version__}")
_native.load_torch(os.fsencode(torch._C.__file__))

LIBRARY = torch.library.Library("normkiln", "DEF")
KEYS = ("CPU",) if torch.version.cuda is None else ("CPU", "CUDA")
PLAIN = (torch.Tensor, torch.nn.Parameter)  # subclasses such as DTensor have no rules for our operators

# The dtypes of our kernels, each with the default eps of torch's RMSNorm.
DEFAULT_EPS = dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], 2.0**-23) | {torch.float64: 2.0**-52}

# The norms as call_counts() tells them apart, in the order of native/torch/usage.h.
FORMS = ("layer_norm", "rms_norm", "add_layer_norm", "layer_norm_2d", "add_rms_norm")


def is_captured() -> bool:
    """Whether a graph is being recorded that has to run without normkiln."""
    return (
        torch._C._get_tracing_state() is not None
        # Torch 2.10 takes is_exporting() for true in every compile, but has a flag that is right.
        or (torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))
    )


def is_transformed() -> bool:
    """Our operators have no rules for vmap or forward-mode gradients."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_captured()


def are_plain(gradients: Sequence[torch.Tensor]) -> bool:
    for g in gradients:
        if type(g) not in PLAIN or torch._C._functorch.is_legacy_batchedtensor(g):
            return False
    return not is_transformed()


def define(name: str, signature: str) -> None:
    torch.library.define(f"normkiln::{name}", signature, lib=LIBRARY)
