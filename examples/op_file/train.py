"""Trains a small model whose blocks use the op of my_op.json.

normkiln-gen my_op.json --output libmine.so --dtypes f32
python train.py libmine.so
"""

import sys

import torch
from torch import Tensor, nn

import normkiln.torch

WIDTH = 64
mine = normkiln.torch.load(sys.argv[1] if len(sys.argv) > 1 else "libmine.so")


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual, y = mine.add_norm_gate(x, residual, self.gate(x), self.weight, eps=1e-6)
        return self.mix(y), residual


torch.manual_seed(0)
blocks = nn.ModuleList([Block(), Block()])
optimizer = torch.optim.Adam(blocks.parameters(), lr=0.01)
batch = torch.randn(128, WIDTH)
target = batch.roll(1, -1).tanh()

for step in range(51):
    x, residual = batch, torch.zeros_like(batch)
    for block in blocks:
        x, residual = block(x, residual)
    loss = nn.functional.mse_loss(x, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
print("backward kernels:", normkiln.torch.call_counts()["add_norm_gate_backward"])
