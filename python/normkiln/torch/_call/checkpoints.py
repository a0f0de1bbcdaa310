"""A checkpoint computes its forward twice, and both runs have to save the same tensors.

Our kernels save others than torch's operators do. So the second run takes them exactly where the first did, wherever
the switch stands by then, and whichever mode is active.
"""

import contextlib
import inspect
import weakref
from typing import Any

import torch

from normkiln.torch._internals import innermost_hooks

# For each checkpoint whose backward may still come: how many tensors it had saved at each call that was ours.
pending: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_NOT_AT_FIRST = "the first run of its checkpoint ran no kernel"


def is_active() -> bool:
    hooks = innermost_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def settle(objection: str | None) -> str | None:
    """In a checkpoint: notes what stands against a kernel in the first run, and gives that again in the second."""
    pack = inspect.unwrap(innermost_hooks(False)[0])
    with contextlib.suppress(AttributeError, KeyError):  # with a torch that keeps these elsewhere, neither run is ours
        known = dict(zip(pack.__code__.co_freevars, (cell.cell_contents for cell in pack.__closure__), strict=True))
        if "target_frame_ref" in known:
            frame = known["target_frame_ref"]()
            if frame.recomp_counter[known["gid"]] in pending[frame]:
                return None
        elif objection is None and isinstance(known["frame"].recomp_counter, dict):
            pending.setdefault(known["frame"], set()).add(len(known["frame"].weak_holders))
            return None
    return objection or _NOT_AT_FIRST


def seal() -> torch.Tensor:
    """Saved behind a call's tensors. A second run that takes another way, as after unpatch(), has nothing like it."""
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def check_seal(saved: Any) -> None:
    if saved.dtype is not torch.uint8 or saved.numel():
        raise RuntimeError("normkiln: a norm was unpatched or changed between a checkpoint's forward and its backward")
