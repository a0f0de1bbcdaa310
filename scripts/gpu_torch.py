"""Checks normkiln.torch.enable(cuda=True) for check-gpu, against torch's own kernels on the CPU in float64.

Each module, patched or not, and each of five shipped ops runs forward and backward on a side stream, and again in a
CUDA graph that is replayed on new data. A kernel on any other stream would be missing from the graph. With the argument
`cpu`, it checks only the values, on the CPU.
"""

import copy
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

CANNOT_RUN = 77
try:
    import torch
    from torch import Tensor, nn

    import normkiln.torch
except ImportError as error:
    print(error)
    sys.exit(CANNOT_RUN)


class WrittenOut(nn.Module):
    """RMSNorm as Llama spells it, for `patch`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class Op(nn.Module):
    """A shipped op. In f64, for which it has no kernel, torch's operators compute its formula."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.function = getattr(normkiln.torch.ops, name)
        names = list(inspect.signature(self.function).parameters)
        self.elements = [name for name in names if name in ("x", "gate", "residual")]
        columns = [name for name in names if name in ("weight", "bias", "scale", "shift")]
        self.columns = nn.ParameterDict({name: nn.Parameter(torch.ones(width)) for name in columns})

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(**dict(zip(self.elements, inputs, strict=True)), **self.columns, eps=1e-5)


MODULES: dict[str, Callable[[int], nn.Module]] = {
    "layer_norm": nn.LayerNorm,
    "rms_norm": lambda width: nn.RMSNorm(width, 1e-5),
    "add_layer_norm": normkiln.torch.AddLayerNorm,
    "add_rms_norm": lambda width: normkiln.torch.AddRMSNorm(width, 1e-5),
    "layer_norm_2d": normkiln.torch.LayerNorm2d,
    "patch": WrittenOut,
}
OPS = ("rms_norm_llama", "rms_norm_gemma", "adaptive_layer_norm", "layer_norm_heads", "gated_rms_norm")
MODULES |= {name: functools.partial(Op, name) for name in OPS}
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
WIDTHS = (768, 101)


class Case:
    def __init__(self, name: str, dtype: torch.dtype, width: int, device: str) -> None:
        self.name, self.width = name, width
        self.module = MODULES[name](width).to(device, dtype)
        for parameter in self.module.parameters():
            nn.init.normal_(parameter)
        shape = (3, width, 5, 9) if name == "layer_norm_2d" else (3, 45, width)
        count = 3 if name.startswith(("add_", "gated_")) else 2
        if name == "patch":
            normkiln.torch.patch(self.module)
        self.dy, *self.inputs = (torch.empty(shape, dtype=dtype, device=device) for _ in range(count))
        self.refill()

    def refill(self) -> None:
        """With so few bits, x + residual is exact in every dtype."""
        for tensor in (self.dy, *self.inputs):
            tensor.random_(-100, 100).div_(32)

    def run(self) -> list[Tensor]:
        before = normkiln.torch.call_counts()
        results = both_passes(self.module, list(self.module.parameters()), self.inputs, self.dy)
        ran = [kernel for kernel, count in normkiln.torch.call_counts().items() if count > before.get(kernel, 0)]
        for kernel in (f"{self.name}_forward", f"{self.name}_backward"):
            if not any(name.endswith(kernel.removeprefix("patch")) for name in ran):
                raise RuntimeError(f"{kernel} did not run")
        return results

    def verify(self, results: list[Tensor]) -> None:
        wide = copy.deepcopy(self.module).to("cpu", torch.float64)
        normkiln.torch.unpatch(wide)

        def stock(x: Tensor, residual: Tensor | float = 0) -> tuple[Tensor, ...]:
            if self.name == "add_rms_norm":
                return torch.rms_norm(x + residual, [self.width], next(wide.parameters()), 1e-5), x + residual
            if self.name in (*OPS, "rms_norm", "patch"):
                return (wide(*(x, residual)[: len(self.inputs)]),)
            axis, total = 1 if self.name == "layer_norm_2d" else -1, x + residual
            weight, bias = wide.parameters()
            y = torch.layer_norm(total.movedim(axis, -1), [self.width], weight, bias).movedim(-1, axis)
            return (y, total)[: len(self.inputs)]

        dy, *inputs = (tensor.to("cpu", torch.float64) for tensor in (self.dy, *self.inputs))
        with normkiln.torch.disable():
            expected = both_passes(stock, list(wide.parameters()), inputs, dy)
        share = 1e-12 if self.dy.dtype == torch.float64 else max(2 * torch.finfo(self.dy.dtype).eps, 1e-5)
        for index, (actual, exact) in enumerate(zip(results, expected, strict=True)):
            if actual.dtype != self.dy.dtype or not (actual.cpu() - exact).abs().max() <= share * exact.abs().max():
                raise RuntimeError(f"result {index} is wrong")


def both_passes(
    function: Callable[..., Tensor | tuple[Tensor, ...]],
    parameters: list[nn.Parameter],
    inputs: list[Tensor],
    dy: Tensor,
) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    gradients = torch.autograd.grad(outputs, [*leaves, *parameters], [dy] * len(outputs))
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def check(name: str, dtype: torch.dtype, width: int, device: str) -> None:
    if device == "cpu":
        case = Case(name, dtype, width, device)
        return case.verify(case.run())
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        case = Case(name, dtype, width, device)
        case.verify(case.run())  # which also loads the kernels before the capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = case.run()
        case.refill()
        graph.replay()
        case.verify(results)


def main() -> int:
    device = "cpu" if sys.argv[1:] == ["cpu"] else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} sees no GPU")
        return CANNOT_RUN
    torch.manual_seed(0)
    cases, failed = list(itertools.product(MODULES, DTYPES, WIDTHS)), 0
    cases = [case for case in cases if case[1] != torch.float64 or case[0] not in (*OPS, "patch")]
    with normkiln.torch.enable(cuda=device == "cuda"):
        for name, dtype, width in cases:
            try:
                check(name, dtype, width, device)
            except RuntimeError as error:
                failed += 1
                print(f"{name} in {dtype} at width {width} FAILED: {' '.join(str(error).split())[:160]}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
