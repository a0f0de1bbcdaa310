"""patch(), unpatch() and the report."""

import itertools
import warnings
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from normkiln.torch._call import check_environment, fallbacks, switch
from normkiln.torch._call.autograd import is_plain
from normkiln.torch._modules import AddLayerNorm, AddRMSNorm, LayerNorm2d
from normkiln.torch._patch.code import Reach, Unproved
from normkiln.torch._patch.install import has_foreign_forward, install, remove
from normkiln.torch._patch.reads import Reads
from normkiln.torch._patch.survey import guess_call


@dataclass(frozen=True, repr=False)
class Report:
    """By the names of modules: the op that replaced each, or why it was left. It prints as a table."""

    replaced: dict[str, str]
    left: dict[str, str]
    _classes: dict[str, str]

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for verb, outcomes in ("replaced by", self.replaced), ("left:", self.left):
            for name, outcome in outcomes.items():
                groups[self._classes[name], f"{verb} {outcome}"].append(name or "(the model)")
        rows = [("Modules", "Class", "Such as", "Result")]
        rows += [(str(len(names)), kind, names[0], outcome) for (kind, outcome), names in groups.items()]
        widths = [max(len(row[i]) for row in rows) for i in range(3)]
        lines = [f"{a:>{widths[0]}}  {b:{widths[1]}}  {c:{widths[2]}}  {d}" for a, b, c, d in rows]
        return "\n".join([*lines, f"{len(self.replaced)} replaced, {len(self.left)} left"])


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def _device_of(module: nn.Module, model: nn.Module) -> torch.device:
    """Where its calls will be. Accelerate keeps offloaded tensors on the meta device until then."""
    if (device := getattr(getattr(module, "_hf_hook", None), "execution_device", None)) is not None:
        return torch.device(device)
    return next(itertools.chain(module.parameters(), module.buffers(), model.parameters()), torch.empty(0)).device


def _why_not_yet(module: nn.Module, parent: nn.Module, device: torch.device) -> str | None:
    if isinstance(parent, nn.TransformerEncoderLayer) and not parent.training and not switch["CPU"]:
        return "in eval mode, TransformerEncoderLayer can go round it unless enable() is in force"
    if module._compiled_call_impl is not None:
        return "it is compiled"
    is_gathered = getattr(module, "_is_fsdp_managed_module", False)  # for each call, if nothing else shards it
    if not all(is_plain(p) or (is_gathered and len(getattr(p, "placements", ())) == 1) for p in module.parameters()):
        return fallbacks.UNUSUAL
    return {"cpu": None, "cuda": None if switch["CUDA"] else fallbacks.CUDA_IS_OFF}.get(device.type, fallbacks.DEVICE)


def patch(model: nn.Module) -> Report:
    """Makes the norms of a model run on normkiln's kernels, in place, and returns what was replaced and left.

    A module is replaced only if it proves, on probe inputs, to compute what a kernel does.
    """
    _require_module(model)
    check_environment()
    report, proved = Report({}, {}, {}), []
    with warnings.catch_warnings(action="ignore"):  # the survey runs modules that are no norms too
        for name, module in model.named_modules():
            report._classes[name] = type(module).__name__
            try:
                if type(module) in (AddLayerNorm, AddRMSNorm, LayerNorm2d):
                    raise Unproved("it runs our kernels already")
                if isinstance(module, torch.jit.ScriptModule) or has_foreign_forward(module):
                    raise Unproved("something else has replaced its forward", Reach.NO_NORM)
                device, parent = _device_of(module, model), model.get_submodule(name.rpartition(".")[0])
                obstacle = _why_not_yet(module, parent, device)
                plan = guess_call(module, Reads(module), torch.device("cpu") if obstacle else device)[1]
                proved.append(module)
                if obstacle:
                    raise Unproved(f"{obstacle}; {plan} runs once that changes")
                report.replaced[name] = str(plan)
            except Unproved as why:  # a name decides only whether it is worth a mention
                if why.reach > Reach.NO_NORM or "norm" in type(module).__name__.lower():
                    report.left[name] = why.reason
    for module in proved:
        install(module)
    return report


def unpatch(model: nn.Module) -> None:
    """Gives each module that patch() has replaced its own forward back."""
    _require_module(model)
    for module in model.modules():
        remove(module)
