"""The classes that the pickles in tests/released name."""

import torch
from torch import nn

import normkiln.torch


class HandWrittenNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.Sequential(nn.LayerNorm(width), HandWrittenNorm(width), nn.RMSNorm(width))
        self.add, self.op = normkiln.torch.AddRMSNorm(width), normkiln.torch.ops.rms_norm_gemma

    def forward(self, x):
        return self.op(self.add(self.norms(x), x)[0], eps=1e-6) * x
