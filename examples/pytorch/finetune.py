"""Fine-tunes a language model with LoRA on normkiln's kernels, and times it beside an unpatched twin.

pip install normkiln torch transformers peft
python finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 20
"""

import argparse
import copy
import statistics
import time

import peft
import torch
import transformers
from torch import Tensor, nn

import normkiln.torch

TEXT = """A kiln is an oven for firing clay. The potter stacks the dry pots on shelves, shuts the door and raises the
heat slowly, so that the last water leaves without cracking them. The first firing makes them hard and porous. They are
then dipped in glaze and fired again, hotter, until the glaze melts into glass. The kiln has to cool for a whole day
before it is opened, and only then does the potter see which colours the fire has made."""


class Run:
    """A model in training, and the seconds that each of its steps took."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        self.seconds: list[float] = []

    def step(self, tokens: Tensor, seed: int) -> float:
        torch.manual_seed(seed)  # for the twins' dropout
        start = time.perf_counter()
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(time.perf_counter() - start)
        return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20, help="at least 2, since the first is not timed")
    parser.add_argument("--tokens", type=int, help="cuts the text to this length")
    flags = parser.parse_args()
    if flags.steps < 2:
        parser.error(f"--steps is {flags.steps}; expected 2 or more, since the first is not timed")
    if flags.tokens is not None and flags.tokens < 2:
        parser.error(f"--tokens is {flags.tokens}; expected 2 or more, since each is predicted from those before it")

    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(flags.model)(TEXT, return_tensors="pt").input_ids
    tokens = tokens[:, : flags.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    stock = Run(copy.deepcopy(model))

    print(normkiln.torch.patch(model))  # all that a program needs
    patched = Run(model)

    for step in range(flags.steps):  # in turns, so that a busy machine slows both alike
        losses = {run: run.step(tokens, step) for run in ((stock, patched) if step % 2 else (patched, stock))}
        print(f"step {step + 1}: loss {losses[patched]:.4f}, unpatched {losses[stock]:.4f}")

    print("kernel calls:", {name: calls for name, calls in normkiln.torch.call_counts().items() if calls})
    print("fallbacks:", normkiln.torch.fallback_counts() or "none")
    ours, theirs = patched.seconds[1:], stock.seconds[1:]  # the first step includes the proofs
    gain = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    print(
        f"gain: {gain:.2f}x; a step takes {statistics.median(ours):.3f} s, unpatched {statistics.median(theirs):.3f} s"
    )


if __name__ == "__main__":
    main()
