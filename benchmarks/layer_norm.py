"""Verifies and times normkiln from Python beside its peers, on the cpu suite. It prints docs/python-speed.md's tables.

ONNX Runtime takes part if onnx and onnxruntime are installed. torch.compile takes minutes until its cache is full.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import harness
import normkiln.torch
from harness import COMPILED, DTYPES, EAGER, OURS, Call

EPS, SECONDS_A_CASE = 1e-5, 0.5
SUITE = json.loads((Path(__file__).resolve().parent.parent / "tools/bench/shapes.json").read_text())["cpu"]
SHAPES = [(shape["rows"], shape["width"]) for shape in SUITE]
COLUMNS = [(dtype, name) for dtype in DTYPES for name in ("forward", "backward")]
ONNX, NUMPY = "ONNX Runtime", "NumPy"
HAS_ONNX = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))

Times = list[list[dict[str, float]]]  # by shape, column and contender, in microseconds


def onnx_call(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Call:
    import onnx
    import onnxruntime

    helper = onnx.helper
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, list(x.shape))] for name in "xy"]
    parameters = [onnx.numpy_helper.from_array(weight.numpy(), "w"), onnx.numpy_helper.from_array(bias.numpy(), "b")]
    node = helper.make_node("LayerNormalization", ["x", "w", "b"], ["y"], epsilon=EPS)
    graph = helper.make_graph([node], "norm", *ports, parameters)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, ["y"], {"x": x.numpy()})


def operation(name: str, x: torch.Tensor, dy: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
    """What nn.LayerNorm calls, or what its autograd node does, with the arguments."""
    if name == "forward":
        return functools.partial(torch.nn.functional.layer_norm, x, x.shape[1:], weight, bias, EPS)
    _, mean, rstd = torch.native_layer_norm(x, x.shape[1:], weight, bias, EPS)
    backward = torch.ops.aten.native_layer_norm_backward.default
    return functools.partial(backward, dy, x, list(x.shape[1:]), mean, rstd, weight, bias, [True] * 3)


def switch(contender: str) -> Any:
    return normkiln.torch.enable() if contender == OURS else normkiln.torch.disable()


def measure(shape: tuple[int, int], dtype: str, name: str, all_peers: bool) -> dict[str, float]:
    torch.manual_seed(0)
    x, _, weight, bias = tensors = [torch.randn(s).to(DTYPES[dtype]) for s in (shape, shape, shape[1:], shape[1:])]
    call = operation(name, *tensors)
    calls: dict[str, Call] = {OURS: call, EAGER: call}
    if all_peers:
        calls[COMPILED] = functools.partial(harness.compiled(lambda *arguments: call.func(*arguments)), *call.args)
    if all_peers and HAS_ONNX and (dtype, name) == ("f32", "forward"):
        calls[ONNX] = onnx_call(x, weight, bias)
        calls[NUMPY] = functools.partial(normkiln.layer_norm, x.numpy(), shape[1], weight.numpy(), bias.numpy(), EPS)
    expected = harness.as_tuple(operation(name, *(tensor.float() for tensor in tensors))())
    for contender, each in calls.items():
        with switch(contender):
            results = harness.run_counted(contender, each, contender == OURS)
        count = None if contender == OURS else 1  # peers sum dweight and dbias less carefully
        harness.verify(contender, results[:count], expected[:count], DTYPES[dtype])
    return harness.race(calls, SECONDS_A_CASE, around=switch)[0].medians()


def measure_suite(threads: int, all_peers: bool) -> Times:
    torch.set_num_threads(threads)
    return [[measure(shape, *column, all_peers) for column in COLUMNS] for shape in SHAPES]


def print_means(title: str, times: Times, peer: str, ours: str = OURS) -> None:
    columns = zip(*times, strict=True)
    harness.print_row(title, *(harness.mean_speed_up(c, peer, ours) if peer in c[0] else "" for c in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager-row", metavar="TITLE", help="print only the means over torch eager, as a row")
    parser.add_argument("--threads", type=int, default=1, help="for that row; by default 1")
    options = parser.parse_args()
    if options.eager_row:
        return print_means(options.eager_row, measure_suite(options.threads, False), EAGER)

    start, titles = time.monotonic(), [" ".join(column) for column in COLUMNS]
    torch.set_num_threads(1)
    version = importlib.import_module("onnxruntime").__version__ if HAS_ONNX else "is not installed"
    harness.print_machine(f"{ONNX} {version}")
    times = measure_suite(1, True)
    harness.print_head(["Shape"], titles)
    for (rows, width), row in zip(SHAPES, times, strict=True):
        harness.print_row(f"{rows} × {width}", *(f"{t[OURS]:.1f} ({t[EAGER] / t[OURS]:.2f}×)" for t in row))
    harness.print_head(["Speed-up over"], titles)
    for peer in (EAGER, COMPILED, ONNX):
        print_means(peer, times, peer)
    print_means(f"{ONNX}, of `normkiln.layer_norm` on arrays", times, ONNX, NUMPY)
    print_means(f"{EAGER}, both on two threads", measure_suite(2, False), EAGER)
    # Torch reads this variable once, so it takes another process.
    again = [sys.executable, __file__, "--eager-row", f"{EAGER} with `THP_MEM_ALLOC_ENABLE=1`"]
    subprocess.run(again, env={**os.environ, "THP_MEM_ALLOC_ENABLE": "1"}, check=True)
    print(f"\nThis took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
