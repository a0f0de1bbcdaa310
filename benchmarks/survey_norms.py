"""Shows what normkiln.torch.patch() makes of the norm classes of transformers, timm and diffusers.

    pip install . torch transformers timm diffusers && python benchmarks/survey_norms.py

It takes each class whose name ends as a LayerNorm's or an RMSNorm's does, and that holds no norm as a module.
"""

import ast
import collections
import importlib
import importlib.util
import inspect
import re
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

import normkiln.torch

NAMES = re.compile(
    r"^(?!.*Encoder.*Stable|ConvDropout).*(Layer|RMS|Rms)_?[Nn]orm(\d[dD]|1P|Gated|NoBias|Fp32|Exp2d|2dFp32|2dNoBias)?$"
)
WIDTH = 64
CONFIG = types.SimpleNamespace(hidden_size=WIDTH, d_model=WIDTH, eps=1e-6, layer_norm_eps=1e-6, rms_norm_eps=1e-6)


def classes_of(library: str) -> Iterator[tuple[str, str]]:
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:
        raise SystemExit(f"{library} is not installed")
    root = Path(spec.origin).parent
    for file in sorted(root.rglob("*.py")):
        text = file.read_text()
        if not file.name.startswith("modular_") and re.search(r"^class \w*[Nn]orm\w*\(", text, re.M):
            module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            yield from (
                (module, c.name) for c in ast.parse(text).body if isinstance(c, ast.ClassDef) and NAMES.search(c.name)
            )


def instances_of(kind: Any) -> list[nn.Module]:
    """One, or one for each data format."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    arguments: dict[str, Any] = {}
    for p in parameters:
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and (
            p.default is p.empty or p.name in ("dim", "hidden_size")
        ):
            guesses = {"eps": 1e-6, "config": CONFIG, "group": 4, "heads": 4, "affine": True, "bias": True}
            arguments[p.name] = next((value for part, value in guesses.items() if part in p.name), WIDTH)
    sizes = [] if arguments or all(p.kind is not p.VAR_POSITIONAL for p in parameters) else [WIDTH]
    if any(p.name == "data_format" for p in parameters):
        return [kind(*sizes, **arguments, data_format=name) for name in ("channels_last", "channels_first")]
    return [kind(*sizes, **arguments)]


def outcome_for(module: str, name: str) -> str | None:
    try:
        norms = instances_of(getattr(importlib.import_module(module), name))
    except Exception as error:
        return f"left: it could not be made here ({type(error).__name__})"
    if any(NAMES.search(type(child).__name__) for child in norms[0].children()):
        return None
    reports = [normkiln.torch.patch(norm.bfloat16()) for norm in norms]
    left = [report.left.get("", "it is no norm") for report in reports if "" not in report.replaced]
    return f"left: {left[0]}" if left else "; ".join(report.replaced[""] for report in reports)


def main() -> None:
    warnings.simplefilter("ignore")
    for library in ("transformers", "timm", "diffusers"):
        outcomes = collections.defaultdict(list)
        for module, name in classes_of(library):
            if (outcome := outcome_for(module, name)) is not None:
                outcomes[outcome].append(name)
        replaced = sum(len(names) for outcome, names in outcomes.items() if not outcome.startswith("left"))
        version = importlib.import_module(library).__version__
        print(f"{library} {version}: {replaced} of {sum(map(len, outcomes.values()))}")
        for outcome, names in sorted(outcomes.items(), key=lambda pair: -len(pair[1])):
            print(f"{len(names):5}  {outcome}: {', '.join(names if outcome.startswith('left') else names[:2])}")


if __name__ == "__main__":
    main()
