"""What the benchmarks share: verify, then race, then print. It needs only torch, since check-gpu's peers use it too."""

import contextlib
import platform
import random
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
OURS, EAGER, COMPILED = "ours", "torch eager", "torch.compile"
FEWEST_TURNS = 9

Call = Callable[[], Any]


class Unfit(Exception):
    """A contender is wrong, or its time would mislead."""


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or the ninth case would pass the limit on recompiling
    return torch.compile(function, fullgraph=True, dynamic=False)


def run_counted(name: str, call: Call, kernels: int) -> tuple[Any, ...]:
    """The results of a call that must run this many of normkiln's kernels."""
    from normkiln.torch import call_counts

    before = sum(call_counts().values())
    results = as_tuple(call())
    if (ran := sum(call_counts().values()) - before) != kernels:
        raise Unfit(f"{name} ran {ran} of normkiln's kernels, not {kernels}")
    return results


def verify(name: str, results: Any, expected: Any, dtype: torch.dtype, room: float = 1, least: float = 1e-4) -> None:
    """An error is measured against the result's largest element. A quantised result may also be off by one step."""
    for index, (result, wanted) in enumerate(zip(as_tuple(results), as_tuple(expected), strict=True)):
        result, wanted = torch.as_tensor(result), wanted.float()
        share = room * max(2 * torch.finfo(dtype).eps, least)
        share += {torch.int8: 1 / 127, torch.float8_e4m3fn: 1 / 14}.get(result.dtype, 0)
        if not (result.float().reshape(wanted.shape) - wanted).abs().max() <= share * wanted.abs().max():
            raise Unfit(f"{name} is wrong on result {index}, of shape {tuple(wanted.shape)}, in {dtype}")


def cpu_clock(call: Call, repeats: int) -> float:
    return timeit.timeit(call, number=repeats) * 1e6


class Turns(dict[str, list[float]]):
    """What one call of each contender took in each turn."""

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(turns) for name, turns in self.items()}

    def median_speed_up(self, peer: str) -> float:
        return statistics.median(theirs / ours for theirs, ours in zip(self[peer], self[OURS], strict=True))


def race(
    calls: Mapping[str, Call],
    seconds: float,
    clock: Callable[[Call, int], float] = cpu_clock,
    turn: float = 3000,
    around: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    counter: Callable[[], float] = lambda: 0,
) -> tuple[Turns, Turns]:
    """The contenders take turns in shuffled order. Returns their microseconds, and what they added to `counter`.

    A contender repeats its call to fill `turn` microseconds, inside `around(name)`, which is not timed.
    """
    repeats, shuffle = {}, random.Random(0).sample
    for name, call in calls.items():
        with around(name):
            repeats[name] = max(1, round(turn / min(clock(call, 1), clock(call, 1))))
    times, counts = Turns({name: [] for name in calls}), Turns({name: [] for name in calls})
    end = time.monotonic() + seconds
    while min(map(len, times.values())) < FEWEST_TURNS or time.monotonic() < end:
        for name in shuffle(list(calls), len(calls)):
            with around(name):
                before = counter()
                times[name].append(clock(calls[name], repeats[name]) / repeats[name])
                counts[name].append((counter() - before) / repeats[name])
    return times, counts


def mean_speed_up(cases: Iterable[Mapping[str, float]], peer: str, ours: str = OURS) -> str:
    return f"{statistics.geometric_mean(times[peer] / times[ours] for times in cases):.2f}×"


def print_machine(*more: str) -> None:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    print(cpu, f"threads: {torch.get_num_threads()}", f"torch {torch.__version__}", *more, sep="; ", flush=True)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(labels: list[str], figures: list[str]) -> None:
    print()
    print_row(*labels, *figures)
    print("|---" * len(labels) + "|--:" * len(figures) + "|")
