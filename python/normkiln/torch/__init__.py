"""normkiln for PyTorch 2.10 and later. `normkiln.torch.patch(model)` speeds up the norms of a model."""

from normkiln.torch._call.fallbacks import fallback_counts, strict
from normkiln.torch._modules import AddLayerNorm, AddRMSNorm, LayerNorm2d
from normkiln.torch._ops import load, ops
from normkiln.torch._patch import patch, unpatch
from normkiln.torch._patch.install import new_patched as new_patched  # for pickles alone
from normkiln.torch._switch import disable, enable
from normkiln.torch._usage import call_counts, record_shapes

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "LayerNorm2d",
    "call_counts",
    "disable",
    "enable",
    "fallback_counts",
    "load",
    "ops",
    "patch",
    "record_shapes",
    "strict",
    "unpatch",
]
