"""Fuses the residual add, the norms and RoPE of a Qwen3 block, and times it beside the stock one and torch.compile.

pip install normkiln torch transformers
python qwen3_block.py --tokens 512 --dtype bfloat16
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import normkiln.torch
from normkiln.torch import ops


def fused_heads(attention: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """q and k are (B, T, H, D), and cos and sin are (B, T, D). The results are (B, H, T, D)."""
    return [
        ops.rms_norm_rope(heads, norm.weight, cos[:, :, None], sin[:, :, None], norm.variance_epsilon).transpose(1, 2)
        for heads, norm in ((q, attention.q_norm), (k, attention.k_norm))
    ]


def fused_block(block: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    attention, first, second = block.self_attn, block.input_layernorm, block.post_attention_layernorm
    h = ops.rms_norm_llama(x, first.weight, first.variance_epsilon)
    q, k, v = (
        p(h).unflatten(-1, (-1, attention.head_dim)) for p in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    q, k = fused_heads(attention, q, k, cos, sin)
    h = scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True, enable_gqa=True)
    h = attention.o_proj(h.transpose(1, 2).flatten(2))
    x, h = ops.add_rms_norm_llama(h, x, second.weight, second.variance_epsilon)
    y: Tensor = x + block.mlp(h)
    return y


def stock_steps(block: Any, x: Tensor, branch: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """What the block does between its matrix products."""
    q, k = block.self_attn.q_norm(q).transpose(1, 2), block.self_attn.k_norm(k).transpose(1, 2)
    turned = qwen3.apply_rotary_pos_emb(q, k, cos, sin)
    return [block.input_layernorm(x), *turned, total := x + branch, block.post_attention_layernorm(total)]


def fused_steps(block: Any, x: Tensor, branch: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    first, second = block.input_layernorm, block.post_attention_layernorm
    return [
        ops.rms_norm_llama(x, first.weight, first.variance_epsilon),
        *fused_heads(block.self_attn, q, k, cos, sin),
        *ops.add_rms_norm_llama(branch, x, second.weight, second.variance_epsilon),
    ]


def compare(title: str, stock: Callable[..., Any], fused: Callable[..., Any], inputs: list[Any], turns: int) -> None:
    contenders = {"stock": stock, "torch.compile": torch.compile(stock), "normkiln": fused}
    tolerance = 100 * torch.finfo(inputs[1].dtype).eps ** 1.5 + 1e-4
    for run in contenders.values():
        torch.testing.assert_close(run(*inputs), stock(*inputs), rtol=tolerance, atol=tolerance)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, run in contenders.items():
            start = time.perf_counter()
            run(*inputs)
            seconds[name].append(time.perf_counter() - start)
    ms = {name: 1e3 * statistics.median(own) for name, own in seconds.items()}
    gains = [f"{ms[peer] / ms['normkiln']:.2f}× as fast as {peer}" for peer in ("stock", "torch.compile")]
    print(f"{title}: {ms['normkiln']:.2f} ms, {' and '.join(gains)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--heads", type=int, default=16, help="of 128 columns; 16 gives a block of Qwen3-0.6B")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--turns", type=int, default=11)
    options = parser.parse_args()

    heads, dtype = options.heads, getattr(torch, options.dtype)
    sizes = {"hidden_size": 64 * heads, "intermediate_size": 192 * heads, "head_dim": 128}
    config = Qwen3Config(**sizes, num_attention_heads=heads, num_key_value_heads=heads // 2, attn_implementation="sdpa")
    block = qwen3.Qwen3DecoderLayer(config, 0).to(dtype).eval()
    x, branch = torch.randn(2, 1, options.tokens, 64 * heads, dtype=dtype)
    q, k = (torch.randn(1, options.tokens, count, 128, dtype=dtype) for count in (heads, heads // 2))
    tables = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(options.tokens)[None])

    def stock_block(block: Any, x: Tensor, *tables: Tensor) -> Any:
        return block(x, position_embeddings=tables)

    with torch.no_grad(), normkiln.torch.strict():
        compare(
            "The add, the norms and RoPE", stock_steps, fused_steps, [block, x, branch, q, k, *tables], options.turns
        )
        compare("The whole block", stock_block, fused_block, [block, x, *tables], options.turns)


if __name__ == "__main__":
    main()
