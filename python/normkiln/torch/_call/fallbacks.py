"""Counts the calls that run no kernel, by their reasons."""

import contextlib
from collections.abc import Iterator

from normkiln.torch._internals import while_tracing

TRACED = "a tracer, a transform or a mode is active, or a backward makes a graph"
UNUSUAL = "a tensor is of a subclass, nested, sparse or lazily negated"
DEVICE = "the tensors are neither on the CPU nor on a CUDA device"
CUDA_IS_OFF = "the tensors are on a CUDA device, and enable(cuda=True) is not in force"
MISFIT = "no kernel takes this mix of shapes, dtypes and devices"
SMALL = "a small LayerNorm trains faster on torch's kernel"
BY_STATUS = {3: "the library has no kernel for this dtype on this device", 4: "memory ran out"}

_counts: dict[str, int] = {}
_strict_blocks: list[None] = []


@while_tracing
def note(reason: str, detail: str = "") -> None:
    """In a compiled graph, it counts once."""
    _counts[reason] = _counts.get(reason, 0) + 1
    if _strict_blocks and reason != SMALL:
        raise RuntimeError(f"normkiln: strict() refuses a call that runs no kernel, since {reason}{detail}")


def note_refusal(status: int, message: str = "") -> None:
    note(BY_STATUS.get(status, MISFIT), message and f" ({message})")


def fallback_counts() -> dict[str, int]:
    """Returns each reason for which calls in this process have not run a kernel of ours, with their number."""
    return dict(_counts)


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """In this block, on all threads, a call that runs no kernel raises a RuntimeError with the reason."""
    _strict_blocks.append(None)
    try:
        yield
    finally:
        _strict_blocks.pop()
