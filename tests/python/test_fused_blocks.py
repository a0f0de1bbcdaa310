"""The fused ops in the blocks that they are for, beside transformers and diffusers."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from torch_support import counting, outputs_and_gradients
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from normkiln.torch import ops, strict

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/pytorch/qwen3_block.py"
modes = pytest.mark.parametrize("mode", ["f32", "bf16", "autocast"])


def assert_as_stock(mode, stock, fused, module, inputs, kernels):
    """In 16 bits, ours may be no further from the result in f32 than stock is."""

    def results(function, mode):
        dtype = torch.bfloat16 if mode == "bf16" else torch.float32
        module.to(dtype)

        def run(*tensors):
            with torch.autocast("cpu", enabled=mode == "autocast"):
                return function(*tensors)

        return outputs_and_gradients(run, *(t.to(dtype) for t in inputs), parameters=parameters)

    parameters = [p for p in module.bfloat16().parameters() if p.requires_grad]
    inputs = [t.bfloat16() for t in inputs]
    exact, theirs = results(stock, "f32"), results(stock, mode)
    with counting() as ran, strict():
        ours = results(fused, mode)
    assert ran == {f"{name}_{pass_}": count for name, count in kernels.items() for pass_ in ("forward", "backward")}
    for got, other, wanted in zip(ours, theirs, exact, strict=True):
        assert got.dtype == other.dtype
        assert (got - wanted).norm() <= 1.5 * (other - wanted).norm() + 1e-5 * wanted.norm()


@modes
def test_a_qwen3_block(mode):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 80}
    config = Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2, attn_implementation="sdpa")
    block, x = qwen3.Qwen3DecoderLayer(config, 0), torch.randn(2, 19, 96)
    for name, parameter in block.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.3)
    tables = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(38).view(2, 19))
    fused = functools.partial(runpy.run_path(str(EXAMPLE))["fused_block"], block)
    kernels = {"rms_norm_llama": 1, "rms_norm_rope": 2, "add_rms_norm_llama": 1}
    assert_as_stock(mode, lambda x, *tables: block(x, position_embeddings=tables), fused, block, [x, *tables], kernels)


@modes
def test_a_flux_block(mode):
    block = FluxTransformerBlock(dim=64, num_attention_heads=2, attention_head_dim=32)
    for name, parameter in block.named_parameters():  # only the image's half is compared
        parameter.requires_grad_(not re.match(r"ff_context|attn\.(to_add_out|add_q|norm_added_q)", name))

    def fused(image, text, time):
        h, gate, shift, scale, last_gate = block.norm1(image, emb=time)
        branch = block.attn(hidden_states=h, encoder_hidden_states=block.norm1_context(text, emb=time)[0])[0]
        columns = gate[:, None], scale[:, None], shift[:, None]
        image, h = ops.add_adaptive_layer_norm(branch, image, *columns, block.norm2.eps)
        return image + last_gate[:, None] * block.ff(h)

    inputs = [torch.randn(2, 24, 64), torch.randn(2, 5, 64), torch.randn(2, 64)]
    assert_as_stock(mode, lambda *tensors: block(*tensors)[1], fused, block, inputs, {"add_adaptive_layer_norm": 1})


def test_the_example_prints_its_gains(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--tokens", "8", "--heads", "2", "--turns", "1"])
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with counting() as ran:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert (
        len(re.findall(r"[\d.]+× as fast as stock and [\d.]+× as fast as torch.compile", capsys.readouterr().out)) == 2
    )
    assert ran["rms_norm_rope_forward"] == 8
