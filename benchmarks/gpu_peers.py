"""Verifies and times one peer for check-gpu: gpu_peers.py PEER SECONDS PASS:DTYPE:ROWSxWIDTH[:rms_norm]...

Each case gives a line of JSON as soon as it is done, so a run that is cut short keeps what it has.
"""

import argparse
import copy
import functools
import importlib.metadata
import json
import statistics
import sys
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

import harness
from harness import Call

EPS = 1e-5
DTYPES = harness.DTYPES | {"f16": torch.float16, "f64": torch.float64}
MOST_COPIES, LEAST_TURN = 1 << 15, 1e-3  # as in tools/bench/gpu_race.cpp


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

    def copies(self, cache_bytes: int) -> list["Problem"]:
        """So many that what the calls move is twice the cache."""
        moved = self.x.nbytes * (2 if self.forward else 3)
        others = [copy.copy(self) for _ in range(min(2 * cache_bytes // moved, MOST_COPIES - 1))]
        for other in others:
            vars(other).update({name: own.clone() for name, own in vars(self).items() if torch.is_tensor(own)})
        return [self, *others]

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
        expected = self.expected()[: 1 if self.forward and len(outputs) == 1 else None]  # Liger hides its statistics
        harness.verify("the peer", outputs, expected, self.x.dtype, room=2, least=5e-4)


# A peer prepares a shape once. What that gives makes the call for each copy of the tensors.
Binder = Callable[[Problem], Call]


class Eager:
    """Calls the two operators that torch.nn.LayerNorm or RMSNorm and its autograd node call."""

    version = f"PyTorch {torch.__version__}"

    def prepare(self, problem: Problem) -> Binder:
        operator = self.wrap(self.operator_call(problem)[0])
        return lambda own: functools.partial(operator, *self.operator_call(own)[1:])

    def operator_call(self, p: Problem) -> tuple[Any, ...]:
        aten = torch.ops.aten
        if not p.centres and p.forward:
            return aten._fused_rms_norm.default, p.x, [p.width], p.weight, EPS
        if not p.centres:
            return aten._fused_rms_norm_backward.default, p.dy, p.x, [p.width], p.rstd, p.weight, [True] * 2
        if p.forward:
            return aten.native_layer_norm.default, p.x, [p.width], p.weight, p.bias, EPS
        return (
            aten.native_layer_norm_backward.default,
            p.dy,
            p.x,
            [p.width],
            p.mean,
            p.rstd,
            p.weight,
            p.bias,
            [True] * 3,
        )

    def wrap(self, operator: Any) -> Any:
        return operator


class Compiled(Eager):
    version = f"torch.compile of PyTorch {torch.__version__}, in its default mode, for each exact shape"

    def wrap(self, operator: Any) -> Any:
        def traced(*inputs: Any) -> Any:
            if not torch.compiler.is_compiling():
                raise RuntimeError("torch.compile fell back to eager")
            return operator(*inputs)

        return harness.compiled(traced)


class Liger:
    """Calls the two halves of its autograd functions, since autograd itself would leave the graph's stream."""

    def __init__(self) -> None:
        self.layer_norm = importlib.import_module("liger_kernel.ops.layer_norm").LigerLayerNormFunction
        self.rms_norm = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
        self.version = f"Liger {importlib.metadata.version('liger-kernel')}"

    def prepare(self, _: Problem) -> Binder:
        return self.bind

    def bind(self, p: Problem) -> Call:
        function = self.layer_norm if p.centres else self.rms_norm
        # Its RMSNorm computes in f32 as Gemma's does, with no offset, and must not overwrite dy.
        arguments = (p.x, p.weight, p.bias, EPS) if p.centres else (p.x, p.weight, EPS, 0.0, "gemma", False)
        context = types.SimpleNamespace(needs_input_grad=[True] * 3)
        context.save_for_backward = lambda *tensors: setattr(context, "saved_tensors", tensors)
        if p.forward:
            return lambda: [function.forward(context, *arguments)]
        function.forward(context, *arguments)
        return lambda: [gradient for gradient in function.backward(context, p.dy) if gradient is not None]


class Cudnn:
    def __init__(self) -> None:
        self.cudnn = importlib.import_module("cudnn")
        self.handle = self.cudnn.create_handle()
        backend, frontend = self.cudnn.backend_version_string(), self.cudnn.__version__
        self.version = f"cuDNN {backend} through frontend {frontend}, with the plan that its heuristic prefers"

    def prepare(self, problem: Problem) -> Binder:
        p, cudnn, single = problem, self.cudnn, self.cudnn.data_type.FLOAT
        graph = cudnn.pygraph(handle=self.handle, intermediate_data_type=single, compute_data_type=single)
        inputs = {}

        # cuDNN wants four dimensions, and normalises over those in which the weight is not 1.
        def declare(name: str, tensor: torch.Tensor, by_value: bool = False) -> Any:
            rows, width = torch.atleast_2d(tensor).shape
            layout = {"dim": [rows, width, 1, 1], "stride": [width, 1, width, width]}
            port = graph.tensor(name=name, data_type=tensor.dtype, is_pass_by_value=by_value, **layout)
            inputs[name] = port, tensor, layout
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
        for port, like in zip(ports, likes, strict=False):
            port.set_output(True).set_data_type(like.dtype)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=p.x.device)

        def bind(own: Problem) -> Call:
            outputs = [torch.full_like(like, torch.nan) for like in likes]
            memory = {port: torch.atleast_2d(out)[:, :, None, None] for port, out in zip(ports, outputs, strict=False)}
            for name, (port, tensor, layout) in inputs.items():
                memory[port] = getattr(own, name, tensor).as_strided(layout["dim"], layout["stride"])

            def call() -> Sequence[torch.Tensor]:
                cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
                graph.execute(memory, workspace, handle=self.handle)
                return outputs

            return call

        return bind


def microseconds_in_graph(calls: list[Call], seconds: float) -> float:
    """As `normkiln bench` times ours: a turn is one CUDA graph, which goes through all copies of the tensors."""

    def captured(rounds: int) -> torch.cuda.CUDAGraph:
        graph, results = torch.cuda.CUDAGraph(), [None] * len(calls)
        with torch.cuda.graph(graph):
            for index in list(range(len(calls))) * rounds:
                results[index] = calls[index]()  # kept, or the next call would be given memory that is in the cache
        return graph

    def seconds_of(graph: torch.cuda.CUDAGraph) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e-3

    graph = captured(1)
    rounds = 1 + int(LEAST_TURN / min(seconds_of(graph), seconds_of(graph)))
    if rounds > 1:
        graph = captured(rounds)
    turns: list[float] = []
    end = time.monotonic() + seconds
    while len(turns) < harness.FEWEST_TURNS or time.monotonic() < end:
        turns.append(seconds_of(graph))
    return statistics.median(turns) / rounds / len(calls) * 1e6


def measure(peer: Eager | Cudnn | Liger, case: str, seconds: float) -> dict[str, float | str]:
    try:
        problem = Problem(case, "cuda")
        bind = peer.prepare(problem)
        calls = [bind(own) for own in problem.copies(torch.cuda.get_device_properties(0).L2_cache_size)]
        calls[-1]()  # the first call may compile and tune, so it is not the one that is timed or verified
        problem.verify(calls[-1]())
        return {"microseconds": microseconds_in_graph(calls, seconds)}
    except Exception as error:  # whatever a peer raises costs it this case alone
        print(f"{case}: {error}", file=sys.stderr)
        return {"reason": reason_of(error)}


def reason_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]


def main() -> None:
    peers: dict[str, Callable[[], Eager | Cudnn | Liger]]
    peers = {"eager": Eager, "compile": Compiled, "cudnn": Cudnn, "liger": Liger}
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
