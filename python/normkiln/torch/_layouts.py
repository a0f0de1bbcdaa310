"""How tensors lie in memory. A small tensor of the same layout shows how torch would lay out a result."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from torch import Tensor

from normkiln import _native
from normkiln.torch._call.autograd import Order

Result = TypeVar("Result")


class Layout(NamedTuple):
    order: tuple[int, ...]
    single: tuple[bool, ...]  # for each dimension, whether its size is 1
    repeated: tuple[bool, ...]  # and whether its stride is 0
    gaps: tuple[bool, ...]  # and whether room is left between its steps

    def like(self, values: Tensor) -> Tensor:
        """A tensor of this layout, with as many of the values as it holds."""
        sizes = [1 if single else size for single, size in zip(self.single, values.shape, strict=True)]
        distinct = [1 if repeated else size for repeated, size in zip(self.repeated, sizes, strict=True)]
        strides, step = [0] * len(sizes), 1
        for d in reversed(self.order):
            strides[d] = step = step * (2 if self.gaps[d] else 1)
            step *= distinct[d]
        tensor = values.new_empty_strided(distinct, strides)
        return tensor.copy_(values[tuple(map(slice, distinct))]).expand(sizes)


@functools.lru_cache(1024)
def _layout(sizes: Sequence[int], strides: Sequence[int]) -> Layout:
    dims = range(len(sizes))
    order = tuple(sorted(dims, key=lambda d: (-strides[d], sizes[d] == 1)))
    gaps, step = [False] * len(sizes), 1
    for d in reversed(order):
        if sizes[d] > 1 and strides[d] > 0:
            gaps[d], step = strides[d] != step, strides[d] * sizes[d]
    repeated = tuple(strides[d] == 0 and sizes[d] > 1 for d in dims)
    return Layout(order, tuple(size == 1 for size in sizes), repeated, tuple(gaps))


def layout_of(tensor: Tensor) -> Layout | None:
    """None if it is contiguous."""
    return None if tensor.is_contiguous() else _layout(tensor.shape, tensor.stride())


def order_of(tensor: Tensor) -> Order:
    layout = layout_of(tensor)
    return () if layout is None else layout.order


def apart(work: Callable[[], Result]) -> Result:
    """Runs it on a new thread, where none of the caller's modes, hooks or profilers is active, and no call counts."""
    future: Future[Result] = Future()

    def run() -> None:
        _native.stop_noting()
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run)  # an executor would refuse work once the main thread has ended
    thread.start()
    thread.join()
    return future.result()
