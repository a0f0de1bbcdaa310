"""patch(), unpatch() and the report."""

import warnings
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from normkiln.torch._modules import AddLayerNorm, AddRMSNorm, LayerNorm2d
from normkiln.torch._patched import has_foreign_forward, install, remove
from normkiln.torch._survey import proofs, survey
from normkiln.torch._switch import check_environment
from normkiln.torch._watch import STATE, Reach, Unproved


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


def patch(model: nn.Module) -> Report:
    """Makes the norms of a model run on normkiln's kernels, in place, and returns what was replaced and left.

    A module is replaced only if it proves, on probe inputs, to compute what a kernel does.
    """
    _require_module(model)
    check_environment()
    proofs.clear()  # a global that a forward reads may have changed
    report, proved = Report({}, {}, {}), []
    with warnings.catch_warnings(action="ignore"):  # the survey runs modules that are no norms too
        for name, module in model.named_modules():
            report._classes[name] = type(module).__name__
            try:
                if type(module) in (AddLayerNorm, AddRMSNorm, LayerNorm2d):
                    raise Unproved("it runs our kernels already")
                if isinstance(module, torch.jit.ScriptModule) or has_foreign_forward(module):
                    raise Unproved("something else has replaced its forward", Reach.NO_NORM)
                report.replaced[name] = str(survey(module)[1])
                proved.append(module)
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
        if STATE in vars(module):
            remove(module)
