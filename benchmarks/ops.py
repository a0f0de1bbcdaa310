"""Verifies and times op files on one thread, beside torch.compile, eager torch and a copy of their bytes.

It needs normkiln, torch and normkiln-gen. torch.compile takes many minutes on the first run, and is cached after that
in TORCHINDUCTOR_CACHE_DIR. Times are medians in microseconds, and a call allocates its results.
"""

import argparse
import collections
import ctypes
import functools
import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import cpu_vec_isa
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import run_and_get_code
from torch.nn.functional import gelu, layer_norm, silu

import harness
import normkiln.torch
from harness import COMPILED, DTYPES, EAGER, OURS, Call, Unfit, as_tuple

EPS, SECONDS_A_CASE, HEAD = 1e-6, 0.6, 128
SIZES = {"row": (1, 1, 4096), "cache": (2, 32, 1024), "medium": (2, 128, 2048), "memory": (4, 1024, 4096)}
LARGE = 2**18  # elements; on fewer, a speed-up is largely that over torch.compile's guards
PASSES = ("forward", "both")
COPY, F8 = "copy", torch.float8_e4m3fn


def rms(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


def quantised(y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    most = 127 if dtype == torch.int8 else 448
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / most
    q = y * (1 / scale)
    return (q.round() if dtype == torch.int8 else q).clamp(-most, most).to(dtype), scale


def llama(x: Tensor, weight: Tensor) -> Tensor:
    return weight * rms(x).to(x.dtype)


def gemma(x: Tensor, weight: Tensor) -> Tensor:
    return (rms(x) * (1 + weight.float())).to(x.dtype)


def norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return layer_norm(x, x.shape[-1:], weight, bias, EPS)


def l2_norm(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + EPS)).to(x.dtype)


def rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    n = llama(x, weight)
    first, second = n.chunk(2, -1)
    return n * cos + torch.cat([-second, first], -1) * sin


def rope_of_pairs(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    n = llama(x, weight)
    even, odd = n.unflatten(-1, (-1, 2)).unbind(-1)
    return (n.float() * cos + torch.stack([-odd, even], -1).flatten(-2).float() * sin).to(x.dtype)


def in_blocks(y: Tensor) -> tuple[Tensor, Tensor]:
    q, scale = quantised(y.unflatten(-1, (-1, HEAD)), F8)
    return q.flatten(-2), scale.squeeze(-1)


class Op(NamedTuple):
    inputs: str  # a letter each: an element, one in f32, a column, one for each sample, or one for each token's heads
    natural: Callable[..., Any]  # as a model would spell it
    trains: bool = True
    formula: Sequence[str] = ()  # of one that is not shipped; it has eps where it names it, and outputs sum and y

    def file(self, name: str) -> dict[str, Any]:
        names = self.natural.__code__.co_varnames[: len(self.inputs)]
        inputs = {key: "element" if kind == "e" else "column" for key, kind in zip(names, self.inputs, strict=True)}
        outputs = {key: "element" for key in ("sum", "y") if any(s.startswith(f"{key} =") for s in self.formula)}
        inputs |= {"eps": "scalar"} if self.scalars() else {}
        return {"version": 1, "name": name, "inputs": inputs, "formula": self.formula, "outputs": outputs}

    def scalars(self) -> tuple[float, ...]:
        return (EPS,) if not self.formula or any("eps" in line for line in self.formula) else ()


OPS = {
    "rms_norm_llama": Op("ec", llama),
    "rms_norm_gemma": Op("ec", gemma),
    "gated_rms_norm": Op("eec", lambda x, gate, w: (rms(x) * w.float() * silu(gate.float())).to(x.dtype)),
    "gated_rms_norm_qwen": Op("eec", lambda x, gate, w: (llama(x, w) * silu(gate.float())).to(x.dtype)),
    "gated_rms_norm_mamba": Op("eec", lambda x, gate, w: w * rms(x * silu(gate.float())).to(x.dtype)),
    "layer_norm_heads": Op("ess", lambda x, w, b: (norm(x.float()) * w + b).to(x.dtype)),
    "adaptive_layer_norm": Op("ess", lambda x, scale, shift: norm(x) * (1 + scale) + shift),
    "add_rms_norm_f32": Op("efc", lambda x, r, w: (s := x + r, (rms(s) * w).to(x.dtype))),
    "add_rms_norm_i8": Op("eec", lambda x, r, w: (s := x + r, *quantised(rms(s) * w, torch.int8)), trains=False),
    "add_rms_norm_f8": Op("eec", lambda x, r, w: (s := x + r, *quantised(rms(s) * w, F8)), trains=False),
    "layer_norm_i8": Op("ecc", lambda *inputs: quantised(norm(*[t.float() for t in inputs]), torch.int8), trains=False),
    "add_rms_norm_llama": Op("eec", lambda x, r, w: (s := x + r, llama(s, w))),
    "rms_norm_rope": Op("ectt", rope),
    "add_adaptive_layer_norm": Op(
        "eesss", lambda x, r, g, scale, shift: (s := r + g * x, norm(s) * (1 + scale) + shift)
    ),
    "add_rms_norm_f8_blocks": Op("eec", lambda x, r, w: (s := x + r, *in_blocks(rms(s) * w)), trains=False),
    "rope_of_pairs": Op(
        "ectt",
        rope_of_pairs,
        formula=["n = stored(stored(rms_norm(x, eps)) * weight)", "y = n * cos + rotate_pairs(n) * sin"],
    ),
    "log_softmax": Op(
        "e", lambda x: torch.log_softmax(x, -1), formula=["s = x - row_max(x)", "y = s - log(row_sum(exp(s)))"]
    ),
    "norm_add_norm": Op(
        "eecc",
        lambda x, residual, post, pre: (s := residual + gemma(x, post), gemma(s, pre)),
        formula=[
            "sum = stored(residual + stored(rms_norm(x, eps) * (1 + post)))",
            "y = rms_norm(sum, eps) * (1 + pre)",
        ],
    ),
    "layer_norm_gelu": Op("ecc", lambda x, w, b: gelu(norm(x, w, b)), formula=["y = gelu(layer_norm(x, eps) * w + b)"]),
    "l2_norm": Op("e", l2_norm, formula=["y = x * (1 / sqrt(row_sum(x * x) + eps))"]),
    "capped_softmax": Op(
        "e",
        lambda x: torch.softmax(30 * torch.tanh(x.float() / 30), -1).to(x.dtype),
        formula=["e = exp(30 * tanh(x * (1 / 30)))", "y = e * (1 / row_sum(e))"],
    ),
}


def generate(names: Sequence[str], dtypes: Sequence[str], gen: str, cache: Path) -> Any:
    """Compiles the formulas that are not shipped, with no schedule of their own."""
    target = {"AVX512": "x86-avx512", "AVX2": "x86-avx2"}.get(torch.backends.cpu.get_cpu_capability())
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.json") for name in names]
        for file in files:
            file.write_text(json.dumps(OPS[file.stem].file(file.stem)))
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
    x = (*shape[:2], shape[2] // HEAD, HEAD) if "t" in kinds else shape
    shapes = {"e": x, "f": x, "c": x[-1:], "s": (shape[0], 1, shape[-1]), "t": (*shape[:2], 1, HEAD)}
    return [torch.randn(shapes[kind]).to(torch.float32 if kind == "f" else dtype) for kind in kinds]


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def both_passes(forward: Call, inputs: Sequence[Tensor], arriving: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs = as_tuple(forward())
    return *outputs, *torch.autograd.grad(outputs, inputs, arriving)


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
    calls: dict[str, Call] = {
        OURS: functools.partial(ours, *inputs, *op.scalars()),
        COMPILED: functools.partial(harness.compiled(op.natural), *inputs),
        EAGER: functools.partial(op.natural, *inputs),
    }
    reference: Call = functools.partial(op.natural, *wide)
    arriving = [torch.randn_like(y) for y in as_tuple(calls[EAGER]())] if training else []
    if training:
        calls = {name: functools.partial(both_passes, call, inputs, arriving) for name, call in calls.items()}
        reference = functools.partial(both_passes, reference, wide, [g.float() for g in arriving])

    _, sources = run_and_get_code(calls[COMPILED])
    if not sources or not all("at::vec::" in source for source in sources):
        raise Unfit(f"Inductor wrote no vector code for {ours.__name__}, so the race would be unfair")
    expected = reference()
    for contender, call in calls.items():
        results = harness.run_counted(contender, call, 1 + training if contender == OURS else 0)
        try:  # peers round more often and sum less carefully, and eager sums some gradients in bf16
            harness.verify(contender, results, expected, dtype, room=1 if contender == OURS else 4)
        except Unfit as error:
            if contender != EAGER:
                raise
            print(f"warning: {error}", file=sys.stderr)
    source = torch.ones(bytes_moved(calls[OURS], [*inputs, *arriving]) // 8)
    return calls | {COPY: functools.partial(torch.zeros_like(source).copy_, source)}


def summarise(results: dict[tuple[str, str, str, str], dict[str, float]]) -> None:
    harness.print_head(["Ops", "Tensors", "Pass"], [f"Over {COMPILED}", "The least", f"Over {EAGER}", "The least"])
    groups = collections.defaultdict(list)
    for (name, _, size, pass_), times in results.items():
        for tensors in ["All", *[f"At least {LARGE} elements"] * (math.prod(SIZES[size]) >= LARGE)]:
            groups["Others" if OPS[name].formula else "Shipped", tensors, pass_].append(times)
    for labels, cases in sorted(groups.items(), reverse=True):
        cells = []
        for peer in (COMPILED, EAGER):
            cells += [harness.mean_speed_up(cases, peer), f"{min(t[peer] / t[OURS] for t in cases):.2f}×"]
        harness.print_row(*labels, *cells)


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
    harness.print_machine(f"Inductor for {str(isa).split()[0]}", f"shapes {SIZES}")
    own = [name for name in options.ops if OPS[name].formula]
    cache = Path(cache_dir(), "normkiln")
    library = generate(own, options.dtypes, options.gen, cache) if own else None

    if not options.compile_only:
        harness.print_head(["Op", "Dtype", "Size", "Pass"], ["Ours", COMPILED, EAGER, "Ours / copy"])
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
        turns, faults = harness.race(calls, SECONDS_A_CASE, counter=page_faults)
        results[case] = times = turns.medians()
        peers = [f"{times[peer]:.1f} ({times[peer] / times[OURS]:.2f}×)" for peer in (COMPILED, EAGER)]
        harness.print_row(*case, f"{times[OURS]:.1f}", *peers, f"{times[OURS] / times[COPY]:.2f}")
        if (most := max(faults.medians().values())) >= 1:
            print(f"warning: a contender had {most:.0f} page faults a call in that case", file=sys.stderr)
    if results:
        summarise(results)


if __name__ == "__main__":
    main()
