"""Verifies and times normkiln from Python beside its peers, on the cpu suite. It prints docs/python-speed.md's tables.

It needs normkiln, torch, onnx and onnxruntime. torch.compile takes minutes on the first run, and is cached after that.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

import normkiln
import normkiln.torch

EPS = 1e-5
FEWEST_TURNS, SECONDS_A_TURN, SECONDS_A_CASE = 9, 0.003, 0.5
SUITE = json.loads((Path(__file__).resolve().parent.parent / "tools/bench/shapes.json").read_text())["cpu"]
SHAPES = [(shape["rows"], shape["width"]) for shape in SUITE]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
COLUMNS = [(dtype, name) for dtype in DTYPES for name in ("forward", "backward")]
OURS, EAGER, COMPILED, ONNX, NUMPY = "ours", "torch eager", "torch.compile", "ONNX Runtime", "NumPy"

Call = Callable[[], Any]
Times = list[list[dict[str, float]]]  # by shape, column and contender, in microseconds


def onnx_call(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Call:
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


def verify(contender: str, results: Any, expected: Any, dtype: torch.dtype) -> None:
    """Peers sum dweight and dbias less carefully, so only their y or dx has to agree."""
    results, expected = ([value] if hasattr(value, "shape") else value for value in (results, expected))
    share = max(2 * torch.finfo(dtype).eps, 1e-4)
    for result, wanted in list(zip(results, expected, strict=True))[: None if contender == OURS else 1]:
        if not (torch.as_tensor(result) - wanted).abs().max() <= share * wanted.abs().max():
            sys.exit(f"{contender} is wrong on a result of shape {tuple(wanted.shape)} in {dtype}")


def race(calls: dict[str, Call], expected: Any, dtype: torch.dtype) -> dict[str, float]:
    def switch(contender: str) -> Any:
        return normkiln.torch.enable() if contender == OURS else normkiln.torch.disable()

    repeats = {}
    for contender, call in calls.items():
        before = normkiln.torch.call_counts()
        with switch(contender):
            verify(contender, call(), expected, dtype)
            repeats[contender] = max(1, round(SECONDS_A_TURN / min(timeit.repeat(call, number=1, repeat=2))))
        if (normkiln.torch.call_counts() != before) != (contender == OURS):
            sys.exit(f"{contender} ran the wrong kernels")
    turns: dict[str, list[float]] = {contender: [] for contender in calls}
    end = time.monotonic() + SECONDS_A_CASE
    while len(turns[OURS]) < FEWEST_TURNS or time.monotonic() < end:
        for contender, call in calls.items():
            with switch(contender):
                turns[contender].append(timeit.timeit(call, number=repeats[contender]) / repeats[contender] * 1e6)
    return {contender: statistics.median(times) for contender, times in turns.items()}


def measure(shape: tuple[int, int], dtype: str, name: str, all_peers: bool) -> dict[str, float]:
    x, dy, weight, bias = tensors = [tensor.to(DTYPES[dtype]) for tensor in data(shape)]
    call = operation(name, *tensors)
    calls: dict[str, Call] = {OURS: call, EAGER: call}
    if all_peers:
        torch.compiler.reset()
        compiled = torch.compile(lambda *arguments: call.func(*arguments), fullgraph=True, dynamic=False)
        calls[COMPILED] = functools.partial(compiled, *call.args)
    if all_peers and (dtype, name) == ("f32", "forward"):
        calls[ONNX] = onnx_call(x, weight, bias)
        calls[NUMPY] = functools.partial(normkiln.layer_norm, x.numpy(), shape[1], weight.numpy(), bias.numpy(), EPS)
    return race(calls, operation(name, *(tensor.float() for tensor in tensors))(), DTYPES[dtype])


@functools.lru_cache(1)
def data(shape: tuple[int, int]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(sizes) for sizes in (shape, shape, shape[1:], shape[1:])]


def measure_suite(threads: int, all_peers: bool) -> Times:
    torch.set_num_threads(threads)
    return [[measure(shape, *column, all_peers) for column in COLUMNS] for shape in SHAPES]


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(title: str) -> None:
    print()
    print_row(title, *map(" ".join, COLUMNS))
    print("|---" + "|--:" * len(COLUMNS) + "|")


def print_times(shape: tuple[int, ...], row: list[dict[str, float]]) -> None:
    print_row(" × ".join(map(str, shape)), *(f"{t[OURS]:.1f} ({t[EAGER] / t[OURS]:.2f}×)" for t in row))


def print_means(title: str, times: Times, peer: str, ours: str = OURS) -> None:
    def cell(column: tuple[dict[str, float], ...]) -> str:
        return f"{statistics.geometric_mean(t[peer] / t[ours] for t in column):.2f}×" if peer in column[0] else ""

    print_row(title, *map(cell, zip(*times, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager-row", metavar="TITLE", help="print only the means over torch eager, as a row")
    parser.add_argument("--threads", type=int, default=1, help="for that row; by default 1")
    options = parser.parse_args()
    if options.eager_row:
        return print_means(options.eager_row, measure_suite(options.threads, False), EAGER)

    start = time.monotonic()
    print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}", flush=True)
    times = measure_suite(1, True)
    print_head("Shape")
    for shape, row in zip(SHAPES, times, strict=True):
        print_times(shape, row)
    print_head("Speed-up over")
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
