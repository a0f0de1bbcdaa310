"""Verifies and times patched modules and normkiln's own beside stock torch, on one thread. It prints a table."""

import copy
import functools
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import normkiln.torch

TURNS, SECONDS_A_TURN = 31, 0.004


class LlamaNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class AddLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, residual: Tensor) -> Any:  # type: ignore[override]
        return super().forward(total := x + residual), total


class AddRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor, residual: Tensor) -> Any:  # type: ignore[override]
        return super().forward(total := x + residual), total


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return y.contiguous() if x.is_contiguous() else y


def step(module: nn.Module, inputs: list[Tensor], dy: Tensor | None) -> list[Tensor]:
    result = module(*inputs)
    y = result[0] if isinstance(result, tuple) else result
    return [y] if dy is None else [y, *torch.autograd.grad(y, [*inputs, *module.parameters()], dy)]


def speed_up(stock: Callable[[], Any], ours: Callable[[], Any]) -> str:
    for got, wanted in list(zip(ours(), stock(), strict=True))[:2]:  # stock sums the parameters' gradients in 16 bits
        torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.05)
    calls = int(SECONDS_A_TURN / timeit.timeit(stock, number=1)) + 1
    ratios = [timeit.timeit(stock, number=calls) / timeit.timeit(ours, number=calls) for _ in range(TURNS)]
    return f"{statistics.median(ratios):.2f}×"


def measure(kind: Any, x: Tensor) -> None:
    own, cells = getattr(normkiln.torch, kind.__name__, None), []
    for dtype in (torch.float32, torch.bfloat16):
        stock = kind(x.shape[1], dtype=dtype)
        ours = copy.deepcopy(stock) if own is None else own(x.shape[1], dtype=dtype)
        normkiln.torch.patch(ours)
        inputs = [torch.randn_like(x, dtype=dtype).requires_grad_() for _ in range(2 if "Add" in kind.__name__ else 1)]
        for dy in (None, torch.randn_like(inputs[0])):
            with torch.set_grad_enabled(dy is not None):
                cells.append(speed_up(*(functools.partial(step, module, inputs, dy) for module in (stock, ours))))
    title = f"`{kind.__name__}`{', patched' if own is None else ''}{'' if x.is_contiguous() else ', channels-last'}"
    print(f"| {title} | {' × '.join(map(str, x.shape))} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    print("| Module | x | f32 forward | f32 both passes | bf16 forward | bf16 both passes |\n|---|---|--:|--:|--:|--:|")
    for kind in (nn.LayerNorm, nn.RMSNorm, LlamaNorm, AddLayerNorm, AddRMSNorm):
        for rows in (1, 512):
            measure(kind, torch.empty(rows, 768))
    for memory_format in (torch.contiguous_format, torch.channels_last):
        measure(LayerNorm2d, torch.empty(8, 96, 56, 56, memory_format=memory_format))


if __name__ == "__main__":
    main()
