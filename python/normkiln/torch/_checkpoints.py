"""A checkpoint computes its forward twice, and both runs have to save the same tensors.

Our kernels save others than torch's operators do. So the second run takes them exactly where the first did, wherever
the switch stands by then, and whichever mode is active.
"""

import contextlib
import inspect
import weakref
from typing import Any

import torch

from normkiln.torch._direct import is_eager

# For each checkpoint whose backward may still come: how many tensors it had saved at each call that was ours.
pending: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()

innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def may_run(is_wanted: bool = True) -> bool:
    """Whether this call may go to _direct.py."""
    is_wanted, hooks = is_wanted and is_eager(), innermost_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return is_wanted
    if not torch.is_grad_enabled():
        return is_wanted
    pack = inspect.unwrap(hooks[0])
    with contextlib.suppress(AttributeError, KeyError):  # with a torch that keeps these elsewhere, neither run is ours
        known = {
            name: cell.cell_contents for name, cell in zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
        }
        if "target_frame_ref" in known:
            frame = known["target_frame_ref"]()
            return frame.recomp_counter[known["gid"]] in pending[frame]
        frame = known["frame"]
        if is_wanted and isinstance(frame.recomp_counter, dict):
            pending.setdefault(frame, set()).add(len(frame.weak_holders))
            return True
    return False
