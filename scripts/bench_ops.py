"""Verifies and times op files on one thread, beside torch.compile, eager torch and a copy of their bytes.

It needs normkiln, torch and normkiln-gen. torch.compile takes many minutes on the first run, and is cached after that
in TORCHINDUCTOR_CACHE_DIR. Times are medians in microseconds, and a call allocates its results.
"""

import argparse
import ctypes
import functools
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import cpu_vec_isa
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import normkiln.torch

EPS = 1e-6
FEWEST_TURNS, SECONDS_A_TURN, SECONDS_A_CASE = 9, 0.003, 0.6
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
SIZES = {"row": (1, 1, 4096), "cache": (2, 32, 1024), "memory": (4, 1024, 4096)}
PASSES = ("forward", "both")
OURS, COMPILED, EAGER, COPY = "ours", "torch.compile", "torch eager", "copy"

Call = Callable[[], Any]


def rms(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def quantised(y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    most = 127 if dtype == torch.int8 else 448
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / most
    q = y * (1 / scale)
    return (q.round() if dtype == torch.int8 else q).clamp(-most, most).to(dtype), scale


def rms_norm_llama(x: Tensor, weight: Tensor) -> Any:
    return weight * rms(x).to(x.dtype)


def rms_norm_gemma(x: Tensor, weight: Tensor) -> Any:
    return (rms(x) * (1 + weight.float())).to(x.dtype)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    return (rms(x) * weight.float() * functional.silu(gate.float())).to(x.dtype)


def gated_rms_norm_qwen(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    return (rms_norm_llama(x, weight) * functional.silu(gate.float())).to(x.dtype)


def gated_rms_norm_mamba(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    return weight * rms(x * functional.silu(gate.float())).to(x.dtype)


def layer_norm_heads(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return (functional.layer_norm(x.float(), x.shape[-1:], eps=EPS) * weight + bias).to(x.dtype)


def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Any:
    return functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def add_rms_norm_f32(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    return total, (rms(total) * weight).to(x.dtype)


def add_rms_norm_i8(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    return total, *quantised(rms(total) * weight, torch.int8)


def add_rms_norm_f8(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    return total, *quantised(rms(total) * weight, torch.float8_e4m3fn)


def layer_norm_i8(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return quantised(functional.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), EPS), torch.int8)


def norm_add_norm(x: Tensor, residual: Tensor, post: Tensor, pre: Tensor) -> Any:
    total = residual + rms_norm_gemma(x, post)
    return total, rms_norm_gemma(total, pre)


def layer_norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return functional.gelu(functional.layer_norm(x, x.shape[-1:], weight, bias, EPS))


def l2_norm(x: Tensor) -> Any:
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + EPS)).to(x.dtype)


def capped_softmax(x: Tensor) -> Any:
    return torch.softmax(30 * torch.tanh(x.float() / 30), -1).to(x.dtype)


class Op(NamedTuple):
    natural: Callable[..., Any]
    inputs: str  # a letter each: an element, one in f32, a column, or a column for each sample
    trains: bool = True
    formula: Sequence[str] = ()  # of one that is not shipped; it has eps where it names it, and outputs sum and y

    def file(self) -> dict[str, Any]:
        names = self.natural.__code__.co_varnames[: len(self.inputs)]
        inputs = {name: "element" if kind == "e" else "column" for name, kind in zip(names, self.inputs, strict=True)}
        outputs = {name: "element" for name in ("sum", "y") if any(s.startswith(f"{name} =") for s in self.formula)}
        inputs |= {"eps": "scalar"} if self.scalars() else {}
        name = self.natural.__name__
        return {"version": 1, "name": name, "inputs": inputs, "formula": self.formula, "outputs": outputs}

    def scalars(self) -> tuple[float, ...]:
        return (EPS,) if not self.formula or any("eps" in line for line in self.formula) else ()


OPS = {
    op.natural.__name__: op
    for op in [
        Op(rms_norm_llama, "ec"),
        Op(rms_norm_gemma, "ec"),
        Op(gated_rms_norm, "eec"),
        Op(gated_rms_norm_qwen, "eec"),
        Op(gated_rms_norm_mamba, "eec"),
        Op(layer_norm_heads, "ess"),
        Op(adaptive_layer_norm, "ess"),
        Op(add_rms_norm_f32, "efc"),
        Op(add_rms_norm_i8, "eec", trains=False),
        Op(add_rms_norm_f8, "eec", trains=False),
        Op(layer_norm_i8, "ecc", trains=False),
        Op(
            norm_add_norm,
            "eecc",
            formula=[
                "sum = stored(residual + stored(rms_norm(x, eps) * (1 + post)))",
                "y = rms_norm(sum, eps) * (1 + pre)",
            ],
        ),
        Op(layer_norm_gelu, "ecc", formula=["y = gelu(layer_norm(x, eps) * weight + bias)"]),
        Op(l2_norm, "e", formula=["y = x * (1 / sqrt(row_sum(x * x) + eps))"]),
        Op(capped_softmax, "e", formula=["e = exp(30 * tanh(x * (1 / 30)))", "y = e * (1 / row_sum(e))"]),
    ]
}


def generate(names: Sequence[str], dtypes: Sequence[str], gen: str, cache: Path) -> Any:
    """Compiles the formulas that are not shipped, with no schedule of their own."""
    target = {"AVX512": "x86-avx512", "AVX2": "x86-avx2"}.get(torch.backends.cpu.get_cpu_capability())
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.json") for name in names]
        for file in files:
            file.write_text(json.dumps(OPS[file.stem].file()))
        library = Path(folder, "libbench.so")
        options = ["--dtypes", ",".join(dtypes), *(["--targets", target] if target else [])]
        subprocess.run([gen, *files, "--output", library, "--cache", cache, *options], check=True, stdout=sys.stderr)
        return normkiln.torch.load(library)


def keep_freed_memory() -> None:
    """Otherwise each large result is fresh pages, and faulting those in takes longer than any contender."""
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(mmap_max, 0) and mallopt(trim_threshold, -1)):
        sys.exit("this C library's malloc cannot be told to keep its pages")


def make_inputs(kinds: str, shape: tuple[int, int, int], dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    shapes = {"e": shape, "f": shape, "c": shape[-1:], "s": (shape[0], 1, shape[-1])}
    return [torch.randn(shapes[kind]).to(torch.float32 if kind == "f" else dtype) for kind in kinds]


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def both_passes(forward: Call, inputs: Sequence[Tensor], arriving: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = as_tuple(forward())
    return *outputs, *torch.autograd.grad(outputs, inputs, arriving)


def verify(contender: str, results: Any, expected: Any, dtype: torch.dtype) -> None:
    """Peers round more often and sum less carefully, so they get more room. Eager sums some gradients in bf16."""
    for index, (result, wanted) in enumerate(zip(as_tuple(results), as_tuple(expected), strict=True)):
        share = max(2 * torch.finfo(dtype).eps, 1e-4) * (1 if contender == OURS else 4)
        share += {torch.int8: 1 / 127, torch.float8_e4m3fn: 1 / 14}.get(result.dtype, 0)  # one step
        if not (result.float() - wanted.float()).abs().max() <= share * wanted.float().abs().max():
            message = f"{contender} is wrong on result {index}, of shape {tuple(wanted.shape)}, in {dtype}"
            if contender != EAGER:
                sys.exit(message)
            print(f"warning: {message}", file=sys.stderr)


def bytes_moved(call: Call, given: Sequence[Tensor]) -> int:
    saved: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = {t.data_ptr(): t for t in as_tuple(call())}
    return sum(t.nbytes for t in (*given, *saved, *results.values()))


def prepare(op: Op, ours: Any, dtype: torch.dtype, shape: tuple[int, int, int], training: bool) -> dict[str, Call]:
    """Returns the contenders, compiled and verified."""
    inputs = [t.requires_grad_(training) for t in make_inputs(op.inputs, shape, dtype)]
    wide = [t.detach().float().requires_grad_(training) for t in inputs]
    torch.compiler.reset()
    calls: dict[str, Call] = {
        OURS: functools.partial(ours, *inputs, *op.scalars()),
        COMPILED: functools.partial(torch.compile(op.natural, fullgraph=True, dynamic=False), *inputs),
        EAGER: functools.partial(op.natural, *inputs),
    }
    reference: Call = functools.partial(op.natural, *wide)
    arriving = [torch.randn_like(y) for y in as_tuple(calls[EAGER]())] if training else []
    if training:
        calls = {name: functools.partial(both_passes, call, inputs, arriving) for name, call in calls.items()}
        reference = functools.partial(both_passes, reference, wide, [g.float() for g in arriving])

    _, sources = run_and_get_code(calls[COMPILED])
    if not sources or not all("at::vec::" in source for source in sources):
        sys.exit(f"Inductor wrote no vector code for {op.natural.__name__}, so the race would be unfair")
    expected = reference()
    for contender, call in calls.items():
        before = sum(normkiln.torch.call_counts().values())
        verify(contender, call(), expected, dtype)
        if sum(normkiln.torch.call_counts().values()) - before != (1 + training if contender == OURS else 0):
            sys.exit(f"{contender} ran the wrong kernels")
    source = torch.ones(bytes_moved(calls[OURS], [*inputs, *arriving]) // 8)
    return calls | {COPY: functools.partial(torch.zeros_like(source).copy_, source)}


def race(calls: dict[str, Call]) -> tuple[dict[str, float], float]:
    """Returns the times, and the most page faults that a contender's call had in a usual turn."""
    repeats = {
        name: max(1, round(SECONDS_A_TURN / min(timeit.repeat(call, number=1, repeat=3))))
        for name, call in calls.items()
    }
    turns: dict[str, list[float]] = {name: [] for name in calls}
    faults: dict[str, list[float]] = {name: [] for name in calls}
    end = time.monotonic() + SECONDS_A_CASE
    while len(turns[OURS]) < FEWEST_TURNS or time.monotonic() < end:
        for name, call in calls.items():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            turns[name].append(timeit.timeit(call, number=repeats[name]) / repeats[name] * 1e6)
            faults[name].append((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / repeats[name])
    return {name: statistics.median(t) for name, t in turns.items()}, max(map(statistics.median, faults.values()))


def summarise(results: dict[tuple[str, str, str, str], dict[str, float]]) -> None:
    print("\n| Ops | Pass | Over torch.compile | The least | Over torch eager | The least |\n|---|---|--:|--:|--:|--:|")
    for shipped, pass_ in itertools.product((True, False), PASSES):
        chosen = [t for (name, *_, own), t in results.items() if own == pass_ and shipped != bool(OPS[name].formula)]
        if chosen:
            gains = [[times[peer] / times[OURS] for times in chosen] for peer in (COMPILED, EAGER)]
            cells = [f"{statistics.geometric_mean(each):.2f}× | {min(each):.2f}×" for each in gains]
            print(f"| {'Shipped' if shipped else 'Others'} | {pass_} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, names in {"--ops": [*OPS], "--dtypes": [*DTYPES], "--sizes": [*SIZES], "--passes": [*PASSES]}.items():
        parser.add_argument(flag, nargs="+", choices=names, default=names)
    parser.add_argument("--compile-only", action="store_true", help="fill the caches and verify, but time nothing")
    built = Path(__file__).resolve().parent.parent / "build/bin/normkiln-gen"
    gen = os.environ.get("NORMKILN_GEN", str(built) if built.exists() else "normkiln-gen")
    parser.add_argument("--gen", default=gen, help="the normkiln-gen of this normkiln")
    options = parser.parse_args()

    keep_freed_memory()
    torch.set_num_threads(1)
    isa = cpu_vec_isa.pick_vec_isa()
    if not isa:
        sys.exit("Inductor finds no vector instructions here, and would write scalar code")
    print(f"torch {torch.__version__}, Inductor for {str(isa).split()[0]}, shapes {SIZES}\n")
    own = [name for name in options.ops if OPS[name].formula]
    cache = Path(cache_dir(), "normkiln")
    library = generate(own, options.dtypes, options.gen, cache) if own else None

    if not options.compile_only:
        print("| Op | Dtype | Size | Pass | Ours | torch.compile | torch eager | Ours / copy |")
        print("|---|---|---|---|--:|--:|--:|--:|")
    results = {}
    for case in itertools.product(options.ops, options.dtypes, options.sizes, options.passes):
        name, dtype, size, pass_ = case
        if pass_ == "both" and not OPS[name].trains:
            continue
        ours = getattr(library if name in own else normkiln.torch.ops, name)
        calls = prepare(OPS[name], ours, DTYPES[dtype], SIZES[size], pass_ == "both")
        if options.compile_only:
            print("compiled", *case, flush=True)
            continue
        results[case], faults = race(calls)
        times = results[case]
        peers = [f"{times[peer]:.1f} ({times[peer] / times[OURS]:.2f}×)" for peer in (COMPILED, EAGER)]
        cells = [*case, f"{times[OURS]:.1f}", *peers, f"{times[OURS] / times[COPY]:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if faults >= 1:
            print(f"warning: a contender had {faults:.0f} page faults a call in that case", file=sys.stderr)
    if results:
        summarise(results)


if __name__ == "__main__":
    main()
