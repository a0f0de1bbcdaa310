"""In what people do with a published model, a patch runs a kernel for every norm and gives stock's loss."""

import copy
import datetime
import re
import runpy
import sys
from pathlib import Path

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from torch_support import counting

import normkiln.torch
from normkiln.torch import patch

# Its norms are of the kind whose forward the package kernels resets at each train() and eval().
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, NORMS, WORDS, STEPS, RATE = 2, 5, 512, 2, 1e-3
TOKENS = torch.randint(3, WORDS, (2, 8), generator=torch.Generator().manual_seed(0))
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/pytorch/finetune.py"

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the model's first layers and words, which cost a twentieth of the whole."""
    torch.set_num_threads(1)
    model, folder = load(NAME, num_hidden_layers=LAYERS, dtype=torch.float32), tmp_path_factory.mktemp("model")
    model.resize_token_embeddings(WORDS)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(params=["patched before", "patched after"])
def when(request):
    return request.param


def patched(model):
    report = patch(model)
    assert len(report.replaced) >= NORMS and not report.left, report
    return model


def check(folder, when, wrap, run, forward, backward=0, tolerance=1e-4, op="rms_norm"):
    """`run` gives a list of tensors. Each has to be stock's, within that share of its largest value."""

    def made(when):
        torch.manual_seed(0)
        model = wrap(patched(load(folder)) if when == "patched before" else load(folder))
        return patched(model) if when == "patched after" else model

    stock, ours = made("never"), made(when)
    with counting() as ran_for_stock:
        wanted = run(stock)
    with normkiln.torch.strict(), counting() as ran:
        got = run(ours)
    counts = {f"{op}_forward": forward, f"{op}_backward": backward}
    assert ran == {name: calls for name, calls in counts.items() if calls}
    assert not ran_for_stock
    for a, b in zip(got, wanted, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * float(b.abs().max()))


def loss_of(model, tokens=TOKENS):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def evaluate(model):
    with torch.no_grad():
        return [loss_of(model.eval())]


def train(model, loss_of=loss_of):
    """Gives the losses, and the first step's gradients."""
    parameters, results = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.SGD(parameters, RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model.train())
        loss.backward()
        optimizer.step()
        results += [loss.detach(), *(p.grad.clone() for p in parameters if step == 0)]
    return results


def test_the_trainer_trains_and_evaluates_on_our_kernels(folder, when, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = {"max_steps": STEPS, "optim": "sgd", "learning_rate": RATE, "logging_steps": 1, "use_cpu": True}
    arguments |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainers = {}

    def wrap(model):
        settings = transformers.TrainingArguments(tmp_path, **arguments)
        trainers[model] = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)
        return model

    def run(model):
        trainer = trainers[model]
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        return list(torch.tensor([*losses, trainer.state.log_history[0]["grad_norm"]]))

    check(folder, when, wrap, run, NORMS * (STEPS + 1), NORMS * STEPS)


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))


def test_lora_trains_on_our_kernels(folder, when):
    check(folder, when, with_lora, train, NORMS * STEPS, (NORMS - 1) * STEPS)  # no gradient reaches the first norm


def test_a_norm_that_peft_copies_to_train_it_runs_our_kernels(folder, when):
    def wrap(model):
        return with_lora(model, modules_to_save=["input_layernorm"])

    check(folder, when, wrap, train, NORMS * STEPS, NORMS * STEPS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_our_kernels_in_both_forwards(folder, when, reentrant):
    def wrap(model):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check(folder, when, wrap, train, (NORMS + 2 * LAYERS) * STEPS, NORMS * STEPS)


def test_bf16_autocast_over_f32_weights_trains_on_our_kernels(folder, when):
    def wrap(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate does
        return model

    check(folder, when, wrap, train, NORMS * STEPS, NORMS * STEPS, tolerance=0.05)


def test_a_model_that_is_cast_to_bf16_trains_on_our_kernels(folder, when):
    calls = NORMS * STEPS
    check(folder, when, lambda model: model.bfloat16(), train, calls, calls, tolerance=0.05, op="rms_norm_llama")


OFFLOADED = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], "cpu")
OFFLOADED |= dict.fromkeys(["model.layers.1", "model.norm"], "disk")


def test_a_model_that_is_dispatched_to_disk_runs_our_kernels(folder, when, tmp_path_factory):
    def wrap(model):
        accelerate.dispatch_model(model, OFFLOADED, offload_dir=tmp_path_factory.mktemp("offload"))
        assert model.model.norm.weight.is_meta
        return model

    check(folder, when, wrap, lambda model: evaluate(model) + evaluate(model), 2 * NORMS)


def test_a_model_that_is_loaded_with_a_device_map_runs_our_kernels(folder, tmp_path):
    def wrap(_):
        model = load(folder, device_map=OFFLOADED, offload_folder=tmp_path)
        assert model.model.norm.weight.is_meta
        return model

    check(folder, "patched after", wrap, lambda model: evaluate(model) + evaluate(model.train()), 2 * NORMS)


@pytest.mark.parametrize("when", ["patched before", "patched between", "patched after"])
def test_a_model_whose_hooks_were_removed_again_trains_on_our_kernels(folder, when):
    def hook(model):
        return accelerate.cpu_offload(model, "cpu")

    def unhook(model):
        return accelerate.hooks.remove_hook_from_module(model, recurse=True)

    if when == "patched between":
        check(folder, "patched after", hook, lambda model: train(unhook(model)), NORMS * STEPS, NORMS * STEPS)
    else:
        check(folder, when, lambda model: unhook(hook(model)), train, NORMS * STEPS, NORMS * STEPS)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_generate_runs_our_kernels_for_each_token(folder, options):
    def run(model):
        lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
        result = model.generate(TOKENS, output_logits=True, return_dict_in_generate=True, **lengths, **options)
        return [result.sequences, *result.logits]

    check(folder, "patched before", lambda model: model, run, 3 * NORMS)


def test_save_pretrained_writes_stocks_files_and_keeps_the_patch(folder, tmp_path):
    def run(model):
        results = train(model)
        model.save_pretrained(tmp_path)
        loaded = load(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        return results + evaluate(model) + evaluate(loaded)  # which is not patched

    check(folder, "patched before", lambda model: model, run, NORMS * (STEPS + 1), NORMS * STEPS)


def test_weights_that_are_loaded_in_the_place_of_others_reach_our_kernels(folder, when):
    def run(model):
        before = evaluate(model)
        model.load_state_dict({name: t + ("norm" in name) for name, t in model.state_dict().items()}, assign=True)
        return before + evaluate(model)

    check(folder, when, lambda model: model, run, 2 * NORMS)


@pytest.mark.parametrize("way", ["torch.save", "deepcopy"])
def test_a_copy_of_a_whole_model_trains_its_own_weights_on_our_kernels(folder, when, way, tmp_path):
    def wrap(model):
        evaluate(model)
        if way == "deepcopy":
            return copy.deepcopy(model)
        torch.save(model, tmp_path / "model.pt")
        return torch.load(tmp_path / "model.pt", weights_only=False)

    check(folder, when, wrap, train, NORMS * STEPS, NORMS * STEPS)


def ddp_worker(rank, folder, store):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=5), 2, rank)

    def run(model):
        return train(model, lambda model: loss_of(model, TOKENS[rank, None]))

    try:
        for when in ("patched before", "patched after"):
            check(folder, when, torch.nn.parallel.DistributedDataParallel, run, NORMS * STEPS, NORMS * STEPS)
    finally:
        torch.distributed.destroy_process_group()


def test_ddp_on_two_processes_trains_on_our_kernels(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    other = torch.multiprocessing.spawn(ddp_worker, (folder, tmp_path / "store"), join=False, daemon=True)
    ddp_worker(1, folder, tmp_path / "store")
    assert other.join()


def test_the_example_prints_the_report_the_fallbacks_and_the_gain(tmp_path, monkeypatch, capsys):
    load(NAME, num_hidden_layers=LAYERS).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--model", str(tmp_path), "--steps", "2", "--tokens", "4"])
    with normkiln.torch.strict(), counting() as ran:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert ran == {"rms_norm_forward": 2 * NORMS, "rms_norm_backward": 2 * (NORMS - 1)}
    assert (
        f"{NORMS} replaced, 0 left" in output and "fallbacks: none" in output and re.search(r"gain: \d+\.\d\dx", output)
    )
    (first, _), last = [tuple(map(float, pair)) for pair in re.findall(r"loss (.+), unpatched (.+)", output)]
    assert last[0] == pytest.approx(last[1], abs=0.01) and last[0] < first


def test_a_compiled_model_counts_its_fallbacks_also_after_train(folder):
    model, before = patched(load(folder)).train(), sum(normkiln.torch.fallback_counts().values())
    torch.compile(lambda x: model.model.norm(x), backend="eager", fullgraph=True)(torch.ones(2, 576))
    assert sum(normkiln.torch.fallback_counts().values()) == before + 1


def test_fsdp_trains_on_our_kernels_and_the_report_says_so(folder, when, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        return model

    def run(model):
        return [t.full_tensor() if t.dim() else t for t in train(model)]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        check(folder, when, wrap, run, NORMS * STEPS, NORMS * STEPS)
    finally:
        torch.distributed.destroy_process_group()
