"""What torch.compile does with our kernels, as docs/python.md tells it."""

import pytest
import torch
from torch import nn
from torch_support import both, outputs_and_gradients, randomised, running

from normkiln.torch import AddLayerNorm, LayerNorm2d


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(8), nn.RMSNorm(8), AddLayerNorm(8), LayerNorm2d(6)])

    def forward(self, x):
        y, total = self.norms[2](self.norms[0](x), self.norms[1](x))
        return self.norms[3](y), total


@pytest.mark.parametrize(
    "backend, replaced",
    [("eager", [*both("layer_norm"), *both("rms_norm")]), ("inductor", [])],
    ids=["eager", "inductor"],
)
def test_inductor_writes_its_own_norms_but_calls_our_modules(backend, replaced):
    model, x = randomised(Model().double()), torch.randn(2, 6, 3, 8).double()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with running(*both("add_layer_norm"), *both("layer_norm_2d"), *replaced):
        ours = outputs_and_gradients(compiled, x, parameters=model.parameters())
    eager = outputs_and_gradients(model, x, parameters=model.parameters())
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
