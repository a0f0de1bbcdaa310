"""Counts the calls that run no kernel, by their reasons."""

import contextlib
from collections.abc import Iterator
from typing import Any

from normkiln._dynamo import while_tracing

TRACED = "a tracer, a transform or a mode is active, or a backward makes a graph"
UNUSUAL = "a tensor is of a subclass, nested, sparse or lazily negated"
DEVICE = "the tensors are neither on the CPU nor on a CUDA device"
CUDA_IS_OFF = "the tensors are on a CUDA device, and enable(cuda=True) is not in force"
MISFIT = "no kernel takes this mix of shapes, dtypes and devices"
SMALL = "a small LayerNorm trains faster on torch's kernel"
NO_KERNEL = "the library has no kernel for this dtype on this device"

counts = {SMALL: 0}
_strict_blocks: list[None] = []


@while_tracing
def note(reason: str) -> None:
    """In a compiled graph, it counts once."""
    counts[reason] = counts.get(reason, 0) + 1
    if _strict_blocks and reason != SMALL:
        raise RuntimeError(f"normkiln: strict() refuses a call that runs no kernel, since {reason}")


def instead(result: Any, reason: str) -> Any:
    """The result comes first, so that a mistake in the call gets its own error under strict() too."""
    note(reason)
    return result


def for_status(status: int) -> str:
    return {3: NO_KERNEL, 4: "memory ran out"}.get(status, MISFIT)


def fallback_counts() -> dict[str, int]:
    """Returns each reason for which calls in this process have not run a kernel of ours, with their number."""
    return {reason: count for reason, count in counts.copy().items() if count}


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """In this block, on all threads, a call that runs no kernel raises a RuntimeError with the reason."""
    _strict_blocks.append(None)
    try:
        yield
    finally:
        _strict_blocks.pop()
