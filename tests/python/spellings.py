"""Norms as libraries spell them, and modules that only look like one."""

import math
import os
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EPS = 1e-3


def rms(x, eps=EPS, dim=-1):
    return x * (x.square().mean(dim, keepdim=True) + eps).rsqrt()


def layer(x, eps=EPS, dim=-1):
    return rms(x - x.mean(dim, keepdim=True), eps, dim)


class Spelt(nn.Module):
    """Every instance has this class, so a name cannot tell them apart."""

    def __init__(self, formula, weight=(24,), bias=None, fill=1.0):
        super().__init__()
        self.formula, self.epsilon, self.group = formula, EPS, 8
        self.gamma = None if weight is None else nn.Parameter(torch.full(weight, fill))
        self.beta = None if bias is None else nn.Parameter(torch.zeros(bias))

    def forward(self, x, gate=None):
        return self.formula(self, x, gate)


def once(m, x, _):
    return (rms(x.float(), m.epsilon) * m.gamma).to(x.dtype)


def twice(m, x, _):
    return m.gamma * rms(x.to(torch.float32), m.epsilon).to(x.dtype)


def one_plus(m, x, _):
    return (rms(x.float()) * (1 + m.gamma.float())).type_as(x)


def one_plus_rounded(m, x, _):
    return F.layer_norm(x, m.gamma.shape, m.gamma + 1, m.beta, EPS)


def by_length_of_row(m, x, _):
    v = x.to(torch.float32)
    return (v * torch.rsqrt(pow(v.norm(dim=-1, keepdim=True), 2) / np.sqrt(24) ** 2 + EPS) * m.gamma).to(x.dtype)


def bare(m, x, _):
    return rms(x.float()).to(x.dtype)


def centred(m, x, _):
    return (layer(x.float()) * m.gamma + m.beta).to(x.dtype)


def in_f32(m, x, _):
    return F.layer_norm(x.float(), x.shape[-1:], m.gamma.float(), m.beta.float(), EPS).to(x.dtype)


def gated(m, x, gate):
    return (rms(x.float()) * m.gamma * F.silu(gate.float())).to(x.dtype)


def gated_thrice(m, x, gate):
    return (twice(m, x, None) * nn.SiLU()(gate.float())).to(x.dtype)


def gated_first(m, x, gate):
    v = x.float() if gate is None else x.float() * F.silu(gate.float())
    *rows, width = v.shape
    return m.gamma * rms(v.reshape(*rows, width // m.group, m.group)).reshape(*rows, width).to(x.dtype)


def channels(m, x, _):
    return m.gamma[:, None, None] * layer(x, dim=1) + m.beta[:, None, None]


def permuted(m, x, _):
    return F.layer_norm(x.permute(0, 2, 3, 1), m.gamma.shape, m.gamma, m.beta, EPS).permute(0, 3, 1, 2)


ROWS, HEADS, IMAGES = (4, 210, 24), (4, 150, 3, 24), (2, 24, 20, 22)

# For each: what it becomes in bf16, the shape of x, and how to make it.
NORMS = {
    "LayerNorm": ("layer_norm", ROWS, lambda: nn.LayerNorm(np.int64(24))),
    "LayerNorm of two dimensions": ("layer_norm", HEADS, lambda: nn.LayerNorm((3, 24), bias=False)),
    "LayerNorm without parameters": ("layer_norm", ROWS, lambda: nn.LayerNorm(24, elementwise_affine=False)),
    "RMSNorm": ("rms_norm", ROWS, lambda: nn.RMSNorm(24)),
    "once": ("rms_norm", ROWS, lambda: Spelt(once)),
    "twice": ("rms_norm_llama", ROWS, lambda: Spelt(twice)),
    "one plus": ("rms_norm_gemma", ROWS, lambda: Spelt(one_plus, fill=0.0)),
    "one plus, rounded": ("layer_norm, with 1 + weight", ROWS, lambda: Spelt(one_plus_rounded, bias=(24,), fill=0.0)),
    "by a length": ("rms_norm", ROWS, lambda: Spelt(by_length_of_row)),
    "bare": ("rms_norm", ROWS, lambda: Spelt(bare, None)),
    "centred": ("layer_norm", ROWS, lambda: Spelt(centred, bias=(24,))),
    "in f32": ("layer_norm", ROWS, lambda: Spelt(in_f32, bias=(24,))),
    "gated": ("gated_rms_norm", ROWS, lambda: Spelt(gated)),
    "gated thrice": ("gated_rms_norm_qwen", ROWS, lambda: Spelt(gated_thrice)),
    "gated first": ("gated_rms_norm_mamba, in groups", ROWS, lambda: Spelt(gated_first)),
    "heads, twice": ("rms_norm_llama, for each head", HEADS, lambda: Spelt(twice, (3, 24))),
    "heads, once": ("rms_norm_gemma, with weight - 1, for each head", HEADS, lambda: Spelt(once, (3, 24))),
    "heads, centred": ("layer_norm_heads, for each head", HEADS, lambda: Spelt(centred, (3, 24), (3, 24))),
    "channels": ("layer_norm, channels-first", IMAGES, lambda: Spelt(channels, bias=(24,))),
    "permuted": ("layer_norm, channels-first", IMAGES, lambda: Spelt(permuted, bias=(24,))),
}


def eps_outside(m, x, _):
    return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8) * m.gamma


def unbiased(m, x, _):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + EPS).rsqrt() * m.gamma


def clamped(m, x, _):
    return once(m, x.clamp(-1e4, 1e4), None)


def dropped(m, x, _):
    return F.dropout(once(m, x, None), 1e-9 + random.random() * 1e-9)


def by_value(m, x, _):
    return x if x.square().mean().item() > 1e9 else once(m, x, None)


def by_length(m, x, _):
    return x if x.shape[0] * x.size(1) > 4096 else once(m, x, None)


def by_logarithm(m, x, _):
    return once(m, x, None) * max(1, math.log(x.shape[1], 512))


def cut_short(m, x, _):
    return once(m, x[:, :4096], None)


def frozen_statistic(m, x, _):
    return x * (x.detach().square().mean(-1, keepdim=True) + EPS).rsqrt() * m.gamma


def counting_calls(m, x, _):
    m.group += 1
    return once(m, x, None)


def logging_calls(m, x, _):
    m.log.setdefault("calls", 1)
    return once(m, x, None)


def with_statistic(m, x, _):
    return once(m, x, None), x.mean(-1)


def by_chance(m, x, _):
    return x if random.random() < 1e-9 else once(m, x, None)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda _, y: y.clone())
    backward = staticmethod(lambda _, dy: dy.clamp(-100, 100))


def clipped(m, x, _):
    return Clipped.apply(once(m, x, None))


def squeezed(m, x, _):
    return once(m, x, None).squeeze(1)


LOSSES, SHARED = [], types.SimpleNamespace(gain=1.0)


def with_a_loss(m, x, _):
    LOSSES.append(x.mean())
    return once(m, x, None)


def by_an_object(m, x, _):
    return once(m, x, None) * SHARED.gain


def by_a_lambda(m, x, _):
    return rms(x) * m.gain()


def by_bytes(m, x, _):
    return x if x.nbytes > 1 << 20 else once(m, x, None)


def by_stride(m, x, _):
    return x if x.stride(0) > 1 << 20 else once(m, x, None)


def by_range(m, x, _):
    return x if len(range(x.shape[0])) > 4096 else once(m, x, None)


def by_a_caught_error(m, x, _):
    try:
        is_large = x.abs().max() > 1e9
    except Exception:
        is_large = False
    return x if is_large else once(m, x, None)


def by_gradient_mode(m, x, _):
    return once(m, x, None) * (1 if torch.is_grad_enabled() else 2)


def by_need(m, x, _):
    return once(m, x, None) * (2 if x.requires_grad and x.itemsize == 2 else 1)


def by_a_built_name(m, x, _):
    return once(m, x, None) * getattr(m, "gain" + str(m.group), 1)


def by_the_environment(m, x, _):
    return once(m, x, None) * float(os.environ.get("GAIN", "1"))


def in_f64(m, x, _):
    return (rms(x.double()) * m.gamma).to(x.dtype)


def with_a_tiny_term(m, x, _):
    return once(m, x, None) + x * 1e-20


def with_a_smooth_switch(m, x, _):
    return once(m, x, None) * torch.sigmoid(1e7 - x)


def across_rows(m, x, _):
    return once(m, x, None) + 0 * x.mean()


def overwriting(m, x, _):
    return once(m, x, None).add_(m.gamma.mul_(1), alpha=0)


def by_being_a_parameter(m, x, _):
    return rms(x) * m.gamma if isinstance(m.gamma, nn.Parameter) else rms(x)


def by_a_tensors_attribute(m, x, _):
    return once(m, x, None) * getattr(x, "scale", 1)


def by_a_backend(m, x, _):
    return once(m, x, None) * (2 if torch.backends.cudnn.deterministic else 1)


def with_an_alias(m, x, _):
    losses = LOSSES
    losses += [x.mean()]
    return once(m, x, None)


IMPOSTORS = {
    by_being_a_parameter: "it uses Parameter",
    by_a_tensors_attribute: "it uses getattr on more than self",
    by_a_backend: "it uses backends",
    with_an_alias: "it uses a list's __setitem__",
    by_chance: "it uses random",
    clipped: "it uses Clipped",
    squeezed: "it calls aten::squeeze",
    eps_outside: "no kernel computes its formula",
    unbiased: "no kernel computes its formula",
    clamped: "it calls aten::clamp",
    dropped: "it uses random",
    by_value: "it branches on a value",
    by_length: "it depends on the number of rows",
    by_logarithm: "it depends on the number of rows",
    by_range: "it depends on the number of rows",
    cut_short: "it calls aten::slice",
    frozen_statistic: "it uses a tensor's detach",
    counting_calls: "it changes group",
    logging_calls: "it uses a dict's setdefault",
    with_statistic: "its result is not one tensor",
    with_a_loss: "it uses a list's append",
    by_an_object: "it uses SHARED",
    by_a_lambda: "it uses model",
    by_bytes: "it uses a tensor's nbytes",
    by_stride: "it uses a tensor's stride",
    by_a_caught_error: "it catches exceptions",
    by_gradient_mode: "it uses is_grad_enabled",
    by_need: "it uses a tensor's requires_grad",
    by_a_built_name: "it uses getattr on more than self",
    by_the_environment: "it uses environ",
    in_f64: "it computes in f64",
    with_a_tiny_term: "no kernel computes its formula",
    with_a_smooth_switch: "no kernel computes its formula",
    across_rows: "no kernel computes its formula",
    overwriting: "it raised RuntimeError",
}
