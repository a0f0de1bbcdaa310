"""LayerNorm, RMSNorm and fused ops for NumPy arrays and DLPack tensors. For PyTorch, see normkiln.torch."""

from normkiln import _native
from normkiln._call import ShapeMismatch
from normkiln._functions import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from normkiln._op_files import use_kernels
from normkiln._ops import load, ops

__all__ = [
    "ShapeMismatch",
    "layer_norm",
    "layer_norm_backward",
    "load",
    "ops",
    "rms_norm",
    "rms_norm_backward",
    "use_kernels",
]
__version__: str = _native.version
