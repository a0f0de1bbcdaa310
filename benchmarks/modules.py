"""Verifies and times patched modules and normkiln's own beside stock torch, on one thread. It prints a table."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

import harness
import normkiln.torch
from harness import DTYPES, EAGER, OURS, Call

SECONDS_A_CASE = 0.2
ROWS, IMAGES = [(1, 768), (512, 768)], (8, 96, 56, 56)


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
    y = harness.as_tuple(module(*inputs))[0]
    return [y] if dy is None else [y, *torch.autograd.grad(y, [*inputs, *module.parameters()], dy)]


def speed_up(stock: Call, ours: Call) -> str:
    expected = stock()[:2]  # y and dx, since stock sums the parameters' gradients in 16 bits
    harness.verify(OURS, ours()[:2], expected, expected[0].dtype)
    times, _ = harness.race({EAGER: stock, OURS: ours}, SECONDS_A_CASE)
    return f"{times.median_speed_up(EAGER):.2f}×"


def measure(kind: Any, x: Tensor) -> None:
    own, cells = getattr(normkiln.torch, kind.__name__, None), []
    for dtype in DTYPES.values():
        stock = kind(x.shape[1], dtype=dtype)
        ours = copy.deepcopy(stock) if own is None else own(x.shape[1], dtype=dtype)
        normkiln.torch.patch(ours)
        inputs = [torch.randn_like(x, dtype=dtype).requires_grad_() for _ in range(2 if "Add" in kind.__name__ else 1)]
        for dy in (None, torch.randn_like(inputs[0])):
            with torch.set_grad_enabled(dy is not None):
                cells.append(speed_up(*(functools.partial(step, module, inputs, dy) for module in (stock, ours))))
    title = f"`{kind.__name__}`{', patched' if own is None else ''}{'' if x.is_contiguous() else ', channels-last'}"
    harness.print_row(title, " × ".join(map(str, x.shape)), *cells)


def main() -> None:
    torch.set_num_threads(1)
    harness.print_machine()
    harness.print_head(["Module", "x"], [f"{dtype} {name}" for dtype in DTYPES for name in ("forward", "both passes")])
    for kind in (nn.LayerNorm, nn.RMSNorm, LlamaNorm, AddLayerNorm, AddRMSNorm):
        for shape in ROWS:
            measure(kind, torch.empty(shape))
    for memory_format in (torch.contiguous_format, torch.channels_last):
        measure(LayerNorm2d, torch.empty(IMAGES, memory_format=memory_format))


if __name__ == "__main__":
    main()
