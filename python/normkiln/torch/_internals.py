"""Connects the native module to the torch that is installed, and names the private parts of torch that calls use."""

import os

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from normkiln import _native
from normkiln._dynamo import while_tracing

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
    raise ImportError(f"normkiln.torch needs torch 2.10 or later, but this is {torch.__version__}")
_native.load_torch(os.fsencode(torch._C.__file__))

LIBRARY = torch.library.Library("normkiln", "DEF")

_Key = torch.DispatchKey
_UNUSUAL_KEYS = ~(torch.DispatchKeySet(_Key.BackendSelect) | torch.DispatchKeySet(_Key.ADInplaceOrView)).raw_repr()
_keys_of_thread, _function_modes = torch._C._dispatch_tls_local_include_set, torch._C._len_torch_function_stack
innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks
is_in_torch_func, below_autograd = torch._C._are_functorch_transforms_active, torch._C._AutoDispatchBelowAutograd
# Compares types, dtypes, devices, sizes, strides, whether gradients are required, and the thread's dispatch keys.
TensorGuards = torch._C._dynamo.guards.TensorGuards
# Guards for what else could watch a call.
UNWATCHED = (
    (_function_modes, (), 0, int),
    (innermost_hooks, (False,), None, None),
    (vars(forward_ad), "_current_level", -1, int),
)


def is_eager() -> bool:
    """Each tracer, transform and dispatch mode adds a key to those of its thread. Dynamo cannot trace this."""
    if _keys_of_thread().raw_repr() & _UNUSUAL_KEYS or forward_ad._current_level >= 0:
        return False
    return not _function_modes() or all(
        type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack()
    )


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_captured() -> bool:
    """Whether a graph is being recorded that has to run without normkiln."""
    # Torch 2.10 takes is_exporting() for true in every compile, but has a flag that is right.
    return is_jit_tracing() or (torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))


def is_transformed() -> bool:
    """What Dynamo can tell of is_eager()."""
    return is_in_torch_func() or forward_ad._current_level >= 0 or is_captured()


@while_tracing
def autocast_widens(operator: str, device: str) -> bool:
    """The rule that autocast has for a norm, if it has one, is to run it in f32."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", f"Autocast{device.upper()}")


def autocast_of(x: torch.Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled() or not (x.is_cpu or x.is_cuda):
        return None
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
