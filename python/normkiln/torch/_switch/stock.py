"""Keeps torch's own kernels within reach: our kernel for aten::NAME passes what it declines to normkiln::stock_NAME."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from normkiln import _native
from normkiln.torch._call import fallbacks
from normkiln.torch._internals import LIBRARY

# On the CPU, torch reaches no kernel of RMSNorm. rms_norm.py has what runs there.
_LAYER_NORM = ("native_layer_norm", "native_layer_norm_backward")
OPERATORS = {"CPU": _LAYER_NORM, "CUDA": (*_LAYER_NORM, "_fused_rms_norm", "_fused_rms_norm_backward")}

_kernels: dict[tuple[str, str], Callable[..., Any]] = {}


def remember(name: str, key: str) -> None:
    """Notes the kernel that ours is about to cover."""
    kernel = torch.library.get_kernel(f"aten::{name}", key)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    _kernels[name, key] = functools.partial(kernel.call_boxed, keys)


def _run(name: str, key: str, results: int, *arguments: Any) -> Any:
    try:
        status, outputs = _native.why_declined(), _kernels[name, key](*arguments)
        fallbacks.note_refusal(status)
        return outputs
    except BaseException as error:
        _native.keep_error(error, str(error))
        return (None,) * results


def _define_all() -> None:
    for name in OPERATORS["CUDA"]:
        schema = getattr(torch.ops.aten, name).default._schema
        LIBRARY.define(f"stock_{str(schema).removeprefix('aten::')}")
        for key in OPERATORS:
            kernel = functools.partial(_run, name, key, len(schema.returns))
            torch.library.impl(f"normkiln::stock_{name}", key, kernel, lib=LIBRARY)


_define_all()
