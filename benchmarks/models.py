"""Patches a model, prints the report, and times the model beside an unpatched twin.

    pip install . torch transformers timm
    python benchmarks/models.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/models.py google-t5/t5-small timm:convnext_atto qwen3 --steps prefill,train

A name with a slash is loaded from Hugging Face. The others get random weights: timm:NAME, and small qwen3 and gemma3.
The exit status is 1 if a patched model is further from its f32 self than the stock one, by more than a quarter.
"""

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import harness
import normkiln.torch
from harness import DTYPES, EAGER, OURS, Call

TEXT = topics["execmodel"] + topics["assignment"]  # some English that every Python has
TOKENS = 256
SMALL = dict(vocab_size=4096, hidden_size=512, intermediate_size=1536, num_hidden_layers=6, head_dim=64)
SMALL |= dict(num_attention_heads=8, num_key_value_heads=4)

Inputs = dict[str, Tensor]


def load(name: str) -> tuple[Any, Inputs]:
    """A model without its head, in f32, and an input for it."""
    if name.startswith("timm:"):
        import timm

        return timm.create_model(name.removeprefix("timm:")), {"x": torch.randn(2, 3, 224, 224)}
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "/" not in name:
        config = transformers.AutoConfig.for_model(name.replace("gemma3", "gemma3_text"), **SMALL)
        return transformers.AutoModel.from_config(config), {"input_ids": torch.randint(4096, (1, TOKENS))}
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "input_features":
        return model.get_encoder(), {"input_features": torch.randn(1, model.config.num_mel_bins, 3000) / 2}
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1}
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"][:TOKENS]])
    return model, {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output.last_hidden_state


def prefill(model: Any, inputs: Inputs) -> Call:
    return torch.no_grad()(lambda: model(**inputs))


def decode(model: Any, inputs: Inputs) -> Call | None:
    """One token behind the prompt."""
    first = prefill(model, inputs)()
    if getattr(first, "past_key_values", None) is None:
        return None
    token = {"input_ids": inputs["input_ids"][:, :1]}
    if "decoder_input_ids" in inputs:
        token = {"decoder_input_ids": token["input_ids"], "encoder_outputs": (first.encoder_last_hidden_state,)}  # type: ignore[dict-item]
    return prefill(model, token | {"past_key_values": first.past_key_values})


def train(model: Any, inputs: Inputs) -> Call:
    """Both passes, with no dropout and no optimiser."""

    def step() -> None:
        hidden(model(**inputs)).float().square().mean().backward()
        model.zero_grad()

    return step


STEPS = {"prefill": prefill, "decode": decode, "train": train}


class Stopwatch:
    """Adds up the microseconds that some modules spend in their forward."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.total = 0.0
        for module in modules:
            module.forward = self._timed(module.forward)

    def _timed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = forward(*args, **kwargs)
            self.total += (time.perf_counter() - start) * 1e6
            return result

        return timed


def cells_of(turns: harness.Turns) -> list[str]:
    stock, ours = (turns.medians()[name] / 1e3 for name in (EAGER, OURS))
    return [f"{stock:.2f} → {ours:.2f}", f"{turns.median_speed_up(EAGER):.2f}×"]


def compare(name: str, options: argparse.Namespace) -> tuple[list[list[str]], bool]:
    wide, inputs = load(name)
    exact, dtype = hidden(prefill(wide.eval(), inputs)()), DTYPES[options.dtype]
    models = [wide.to(dtype), copy.deepcopy(wide)]
    inputs = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    report = normkiln.torch.patch(models[1])
    print(f"{name}\n{report}", flush=True)
    stock, ours = (float((hidden(prefill(model, inputs)()) - exact).norm() / exact.norm()) for model in models)
    print(f"Distance from the model in f32: {stock:.2e} stock, {ours:.2e} patched\n", flush=True)
    watch = Stopwatch([model.get_submodule(path) for model in models for path in report.replaced])
    lines = []
    for step in options.steps.split(",") if report.replaced else []:
        theirs, patched = (STEPS[step](model, inputs) for model in models)
        if theirs and patched:  # one call a turn, so that the two caches of decoding grow alike
            whole, norms = harness.race(
                {EAGER: theirs, OURS: patched}, options.seconds, turn=0, counter=lambda: watch.total
            )
            lines.append([name, step, *cells_of(norms), *cells_of(whole)])
    return lines, ours <= 1.25 * stock + 1e-4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--steps", default="prefill,decode", help=f"some of {','.join(STEPS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=5, help="the least time for each line")
    options = parser.parse_args()
    if not set(options.steps.split(",")) <= STEPS.keys():
        parser.error(f"--steps is {options.steps}; expected some of {','.join(STEPS)}")
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    results = [compare(name, options) for name in options.models]
    harness.print_machine(options.dtype, "stock → patched")
    harness.print_head(["Model", "Step"], ["ms in the norms' forward", "Speed-up", "ms in all", "Speed-up"])
    for line in (line for lines, _ in results for line in lines):
        harness.print_row(*line)
    return 0 if all(is_accurate for _, is_accurate in results) else 1


if __name__ == "__main__":
    sys.exit(main())
