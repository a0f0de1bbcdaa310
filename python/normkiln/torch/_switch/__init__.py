"""Puts our kernels in the place of torch's, and takes them out again."""

import contextlib
import functools
import warnings
from contextlib import AbstractContextManager

import torch
from torch.nested._internal.nested_tensor import NestedTensor

from normkiln import _native
from normkiln.torch import _third_derivative
from normkiln.torch._call import check_environment, checkpoints, switch
from normkiln.torch._internals import LIBRARY
from normkiln.torch._switch import rms_norm, stock

_in_python: list[torch.library.Library] = []  # has the kernels of ours that are written in Python, while there are any


def enable(*, cuda: bool = False) -> AbstractContextManager[object]:
    """Runs torch's LayerNorm and RMSNorm on normkiln's kernels, in all threads: on the CPU, and with `cuda` on GPUs.

    It acts at once. In a `with` statement, the end of the block brings back the state from before.
    """
    if cuda and torch.version.cuda is None:
        raise RuntimeError(f"cuda=True needs a torch that was built for CUDA, but this is {torch.__version__}")
    check_environment()
    return _switch_to(("CPU", "CUDA") if cuda else ("CPU",))


def disable() -> AbstractContextManager[object]:
    """Brings back torch's own kernels. Like enable(), it acts at once and can stand in a `with` statement."""
    return _switch_to(())


def _switch_to(keys: tuple[str, ...]) -> AbstractContextManager[object]:
    undo = contextlib.ExitStack()
    undo.callback(_set, tuple(filter(switch.get, switch)))
    _set(keys)
    return undo


def _set(keys: tuple[str, ...]) -> None:
    _spend_override_warning()
    for key in [key for key in switch if switch[key] != (key in keys)]:
        for name in stock.OPERATORS[key]:
            if key in keys:
                stock.remember(name, key)
            _native.set_kernel(name, key, key in keys)
        switch[key] = key in keys
    if keys and not _in_python:
        _in_python.append(_register_python_kernels())
    elif not keys and _in_python and not checkpoints.pending:
        _in_python.pop()._destroy()


def _register_python_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradNestedTensor"):
        library.impl("rms_norm", rms_norm.above_autograd, key)
    library.impl("rms_norm", rms_norm.without_autograd, "BackendSelect", with_keyset=True)
    torch.library.register_torch_dispatch("aten::rms_norm", NestedTensor, rms_norm.jagged_without_autograd, lib=library)
    _third_derivative.register(library)
    return library


@functools.cache
def _spend_override_warning() -> None:
    """Torch warns of the first kernel that covers another. From C++ that goes straight to stderr, past any filter."""
    LIBRARY.define("overridden() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            LIBRARY.impl("overridden", lambda: None, "CPU", allow_override=True)
