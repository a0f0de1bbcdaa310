"""Verifies and times one peer for check-gpu: gpu_peers.py PEER SECONDS PASS:DTYPE:ROWSxWIDTH[:rms_norm]...

Each case gives a line of JSON as soon as it is done, so a run that is cut short keeps what it has.
"""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import harness
from harness import Call

EPS = 1e-5
DTYPES = harness.DTYPES | {"f16": torch.float16, "f64": torch.float64}


class Problem:
    """The parameters have x's dtype, since PyTorch's CUDA kernels take no other."""

    def __init__(self, case: str, device: str) -> None:
        name, dtype, shape, *op = case.split(":")
        self.forward, self.centres = name == "forward", op != ["rms_norm"]
        self.rows, self.width = map(int, shape.split("x"))
        torch.manual_seed(0)
        self.x, self.dy = (torch.randn(self.rows, self.width, dtype=DTYPES[dtype], device=device) for _ in range(2))
        self.weight, self.bias = (torch.randn(self.width, dtype=DTYPES[dtype], device=device) for _ in range(2))
        wide = self.x.to(torch.promote_types(self.x.dtype, torch.float32))
        self.mean = wide.mean(1, keepdim=True) * self.centres
        self.rstd = ((wide - self.mean).square().mean(1, keepdim=True) + EPS).rsqrt()

    def expected(self) -> list[torch.Tensor]:
        """y, mean and rstd, or dx, dweight and dbias. RMSNorm has no mean or dbias."""
        normal = (self.x - self.mean) * self.rstd
        if self.forward and not self.centres:
            return [normal * self.weight, self.rstd]
        if self.forward:
            return [normal * self.weight + self.bias, self.mean, self.rstd]
        dy = self.dy.to(normal.dtype)
        scaled = dy * self.weight
        centred = scaled - scaled.mean(1, keepdim=True) * self.centres
        dx = (centred - normal * (scaled * normal).mean(1, keepdim=True)) * self.rstd
        return [dx, (dy * normal).sum(0), *[dy.sum(0)] * self.centres]

    def verify(self, outputs: Sequence[torch.Tensor]) -> None:
        """A peer need not keep our promises, so this asks only whether it computes the norm."""
        harness.verify("the peer", outputs, self.expected(), self.x.dtype, room=2, least=5e-4)


class Eager:
    """Calls the two operators that torch.nn.LayerNorm or RMSNorm and its autograd node call."""

    version = f"PyTorch {torch.__version__}"

    def prepare(self, problem: Problem) -> Call:
        p, aten = problem, torch.ops.aten
        if not p.centres and p.forward:
            return self.bind(aten._fused_rms_norm.default, p.x, [p.width], p.weight, EPS)
        if not p.centres:
            return self.bind(aten._fused_rms_norm_backward.default, p.dy, p.x, [p.width], p.rstd, p.weight, [True] * 2)
        if p.forward:
            return self.bind(aten.native_layer_norm.default, p.x, [p.width], p.weight, p.bias, EPS)
        backward = aten.native_layer_norm_backward.default
        return self.bind(backward, p.dy, p.x, [p.width], p.mean, p.rstd, p.weight, p.bias, [True] * 3)

    def bind(self, operator: Any, *arguments: Any) -> Call:
        return lambda: operator(*arguments)


class Compiled(Eager):
    version = f"torch.compile of PyTorch {torch.__version__}, in its default mode, for each exact shape"

    def bind(self, operator: Any, *arguments: Any) -> Call:
        def traced(*inputs: Any) -> Any:
            if not torch.compiler.is_compiling():
                raise RuntimeError("torch.compile fell back to eager")
            return operator(*inputs)

        return super().bind(harness.compiled(traced), *arguments)


class Cudnn:
    def __init__(self) -> None:
        self.cudnn = importlib.import_module("cudnn")
        self.handle = self.cudnn.create_handle()
        self.cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        backend, frontend = self.cudnn.backend_version_string(), self.cudnn.__version__
        self.version = f"cuDNN {backend} through frontend {frontend}, with the plan that its heuristic prefers"

    def prepare(self, problem: Problem) -> Call:
        p, cudnn, single = problem, self.cudnn, self.cudnn.data_type.FLOAT
        graph = cudnn.pygraph(handle=self.handle, intermediate_data_type=single, compute_data_type=single)
        memory = {}

        # cuDNN wants four dimensions, and normalises over those in which the weight is not 1.
        def declare(name: str, tensor: torch.Tensor, by_value: bool = False) -> Any:
            rows, width = torch.atleast_2d(tensor).shape
            layout = {"dim": [rows, width, 1, 1], "stride": [width, 1, width, width]}
            port = graph.tensor(name=name, data_type=tensor.dtype, is_pass_by_value=by_value, **layout)
            memory[port] = tensor.as_strided(layout["dim"], layout["stride"])
            return port

        x, weight = declare("x", p.x), declare("weight", p.weight)
        if p.forward:
            eps = declare("eps", torch.tensor(EPS, dtype=torch.float32, device="cpu"), by_value=True)
            phase = cudnn.norm_forward_phase.TRAINING
            if p.centres:
                bias = declare("bias", p.bias)
                ports = graph.layernorm(norm_forward_phase=phase, input=x, scale=weight, bias=bias, epsilon=eps)
            else:
                ports = graph.rmsnorm(norm_forward_phase=phase, input=x, scale=weight, epsilon=eps)
            likes = [p.x, *[p.mean] * p.centres, p.rstd]
        else:
            dy, rstd = declare("dy", p.dy), declare("rstd", p.rstd)
            if p.centres:
                mean = declare("mean", p.mean)
                ports = graph.layernorm_backward(grad=dy, input=x, scale=weight, mean=mean, inv_variance=rstd)
            else:
                ports = graph.rmsnorm_backward(grad=dy, input=x, scale=weight, inv_variance=rstd, has_dbias=False)
            likes = [p.x, p.weight, *[p.bias] * p.centres]
        outputs = [torch.full_like(like, torch.nan) for like in likes]
        for index, output in enumerate(outputs):
            ports[index].set_output(True).set_data_type(output.dtype)
            memory[ports[index]] = torch.atleast_2d(output)[:, :, None, None]
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=p.x.device)

        def call() -> Sequence[torch.Tensor]:
            graph.execute(memory, workspace, handle=self.handle)
            return outputs

        return call


def measure(peer: Eager | Cudnn, case: str, seconds: float) -> dict[str, float | str]:
    try:
        problem = Problem(case, "cuda")
        call = peer.prepare(problem)
        call()  # the first call may compile and tune, so it is not the one that is timed or verified
        problem.verify(call())
        times, _ = harness.race({case: call}, seconds, harness.CudaClock(), turn=0)  # one call, so that L2 is cold
        return {"microseconds": times.medians()[case]}
    except Exception as error:  # whatever a peer raises costs it this case alone
        print(f"{case}: {error}", file=sys.stderr)
        return {"reason": reason_of(error)}


def reason_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]


def main() -> None:
    peers: dict[str, Callable[[], Eager | Cudnn]] = {"eager": Eager, "compile": Compiled, "cudnn": Cudnn}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("seconds", type=float)
    parser.add_argument("cases", nargs="+")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU")
    try:
        peer = peers[options.peer]()
    except Exception as error:
        sys.exit(reason_of(error))
    print(json.dumps({"version": peer.version}), flush=True)
    for case in options.cases:
        print(json.dumps({"case": case, **measure(peer, case, options.seconds)}), flush=True)


if __name__ == "__main__":
    main()
