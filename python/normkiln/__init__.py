"""LayerNorm, RMSNorm and fused ops for NumPy arrays and DLPack tensors. For PyTorch, see normkiln.torch."""

from normkiln import _native, functions
from normkiln._call import ShapeMismatch
from normkiln._decorator import op
from normkiln._functions import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from normkiln._op_files import use_kernels
from normkiln._ops import load, ops
from normkiln._symbols import Column, Element, Group, Row

__all__ = [
    "Column",
    "Element",
    "Group",
    "Row",
    "ShapeMismatch",
    "functions",
    "layer_norm",
    "layer_norm_backward",
    "load",
    "op",
    "ops",
    "rms_norm",
    "rms_norm_backward",
    "use_kernels",
]
__version__: str = _native.version
