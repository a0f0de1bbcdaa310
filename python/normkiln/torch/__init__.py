"""normkiln for PyTorch 2.10 and later. `normkiln.torch.enable()` speeds up the LayerNorm and RMSNorm of any model."""

from normkiln.torch._modules import AddLayerNorm, LayerNorm2d
from normkiln.torch._ops import load, ops
from normkiln.torch._switch import disable, enable
from normkiln.torch._usage import call_counts, record_shapes

__all__ = ["AddLayerNorm", "LayerNorm2d", "call_counts", "disable", "enable", "load", "ops", "record_shapes"]
