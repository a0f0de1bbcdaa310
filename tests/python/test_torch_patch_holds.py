"""A patch holds whatever happens to the model, runs what the module would, and tells when it runs no kernel."""

import copy
import functools
import gc
import random
import threading
import types
import weakref
from collections import Counter

import numpy as np
import pytest
import spellings
import torch
from spellings import Spelt, rms
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import HAS_TORCHSCRIPT, autocast_as_on_cuda, both, counting, outputs_and_gradients, randomised

from normkiln.torch import AddLayerNorm, fallback_counts, patch, strict, unpatch
from normkiln.torch._patch import calls, survey


def patched(stock):
    norm = copy.deepcopy(stock)
    assert patch(norm).replaced
    return norm


def assert_same(norm, stock, x):
    """Twice, since the second call takes the native module's way."""
    for _ in range(2):
        with counting() as ran, strict(), torch.no_grad():
            y = norm(x)
        assert sum(ran.values()) == 1
        torch.testing.assert_close(y, stock(x))


def test_a_forward_that_is_taken_off_or_set_to_the_classes_comes_back():
    norm, x = patched(stock := randomised(Spelt(spellings.twice))), torch.randn(3, 24)
    assert_same(norm, stock, x)
    del norm.forward
    assert_same(norm, stock, x)
    norm.forward = types.MethodType(Spelt.forward, norm)
    assert_same(norm, stock, x)


def test_a_forward_of_another_is_run_and_counted():
    norm, x = patched(Spelt(spellings.twice)), torch.randn(3, 24)
    norm(x), norm(x)
    norm.forward = torch.neg
    assert torch.equal(norm(x), -x)
    with strict(), pytest.raises(RuntimeError, match="something else has replaced"):
        norm(x)


def test_a_hook_that_comes_after_the_first_calls_fires():
    norm, x = patched(stock := Spelt(spellings.twice)), torch.randn(3, 24)
    assert_same(norm, stock, x)
    for module in (norm, stock):
        module.register_forward_hook(lambda _, __, y: y + 1)
    assert_same(norm, stock, x)


EPS, SETTINGS = 1e-6, {"eps": 1e-6}


def reading_eps(place):
    cell = 1e-6

    class Norm(nn.Module):
        options = {"eps": 1e-6}  # noqa: RUF012
        listed = None

        def __init__(self):
            super().__init__()
            self.listed = [1e-6]

        forward = {  # noqa: RUF012
            "global": lambda self, x: rms(x, EPS),
            "closure": lambda self, x: rms(x, cell),
            "class": lambda self, x: rms(x, self.options["eps"]),
            "dict": lambda self, x: rms(x, SETTINGS.get("eps")),
            "list": lambda self, x: rms(x, self.listed[0]),
            "module": lambda self, x: rms(x, spellings.EPS),
        }[place]

    def change(norm, monkeypatch):
        nonlocal cell
        cell = norm.listed[0] = Norm.options["eps"] = 1.0
        monkeypatch.setitem(globals(), "EPS", 1.0)
        monkeypatch.setitem(SETTINGS, "eps", 1.0)
        monkeypatch.setattr(spellings, "EPS", 1.0)

    return Norm(), change


@pytest.mark.parametrize("place", ["global", "closure", "class", "dict", "list", "module"])
def test_an_eps_counts_wherever_it_is_changed(place, monkeypatch):
    (norm, change), x = reading_eps(place), torch.ones(2, 64)
    assert patch(norm).replaced
    assert_same(norm, functools.partial(type(norm).forward, norm), x)
    change(norm, monkeypatch)
    assert_same(norm, lambda x: x * 0.5**0.5, x)


def test_an_eps_that_keeps_changing_is_not_proved_each_time(monkeypatch):
    norm, x, proofs = patched(Spelt(spellings.once)), torch.ones(2, 24), []
    monkeypatch.setattr(survey, "prove", lambda *args, prove=survey.prove: proofs.append(1) or prove(*args))
    for step in range(1, 200):
        norm.epsilon = step / 8
        torch.testing.assert_close(norm(x), x / (1 + step / 8) ** 0.5)
    assert len(proofs) < 10
    for _ in range(2):
        norm(x)
    assert_same(norm, functools.partial(Spelt.forward, norm), x)


def test_after_the_first_call_no_python_looks_for_a_plan(monkeypatch):
    norm = patched(stock := randomised(Spelt(spellings.twice)))
    assert_same(norm, stock, torch.randn(2, 3, 24))
    monkeypatch.setattr(calls.Calls, "run", None)
    assert_same(norm, stock, torch.randn(5, 7, 24))


def test_another_threads_random_numbers_are_left_alone():
    drawn, is_done = [], threading.Event()

    def draw():
        while not is_done.wait(0.0005):
            drawn.extend([random.random(), np.random.rand()])

    (thread := threading.Thread(target=draw)).start()
    report = patch(nn.Sequential(*(nn.RMSNorm(width) for width in (17, 19, 23))))
    is_done.set(), thread.join()
    assert len(report.replaced) == 3 and len(set(drawn)) == len(drawn) > 0


@pytest.mark.parametrize("check", ["default", "none"])
def test_unpatching_inside_a_checkpoint_is_an_error(check):
    norm, (x, gate) = patched(randomised(Spelt(spellings.gated_first))), torch.randn(2, 5, 24, requires_grad=True)
    y = checkpoint(norm, x, gate, use_reentrant=False, determinism_check=check)
    unpatch(norm)
    with pytest.raises(RuntimeError, match="(?i)checkpoint"):
        y.sin().sum().backward()


def test_scripting_leaves_the_model_patched():
    model, x = patched(stock := nn.Sequential(randomised(nn.LayerNorm(24)))), torch.randn(3, 24)
    script = torch.jit.script if HAS_TORCHSCRIPT else torch.jit._script.script
    torch.testing.assert_close(script(model)(x), stock(x))
    assert_same(model, stock, x)


def test_many_norms_are_each_compiled_as_unpatched_ones_are():
    class Norm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return rms(x) * self.weight

    class Other(Norm):
        def forward(self, x):
            return self.weight * rms(x)

    torch.compiler.reset()
    for kind, width in [(kind, width) for kind in (Norm, Other) for width in (8, 16, 24, 32, 40)][:9]:
        norm, x = patched(stock := randomised(kind(width))), torch.randn(3, width)
        torch.testing.assert_close(torch.compile(norm, backend="eager", fullgraph=True)(x), stock(x))


def test_a_deleted_model_is_freed_at_once():
    model, x = nn.Sequential(nn.LayerNorm(24), Spelt(spellings.twice, (24,))), torch.randn(3000, 24)
    gc.disable()
    try:
        patch(model)
        model(x).sum().backward(), model(x)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert [weight() for weight in weights] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("weight", [torch.bfloat16, torch.float32])
def test_a_llama_norm_trains_in_two_kernels_and_its_input_may_be_overwritten(weight):
    def gradients(norm):
        h = x * 1
        with torch.profiler.profile() as profile:
            y = norm(h)
        h += 1
        names = {event.name for event in profile.events()}
        return names, y, *torch.autograd.grad(y.float().square().sum(), [x, norm.gamma])

    x = torch.randn(5, 24).bfloat16().requires_grad_()
    norm = patched(stock := randomised(Spelt(spellings.twice)).to(weight))
    wanted = gradients(stock)[1:]
    for _ in range(2):
        with counting() as ran, strict():
            names, *got = gradients(norm)
        assert ran == dict.fromkeys(both("rms_norm_llama"), 1) and not names & {"aten::clone", "aten::copy_"}
        torch.testing.assert_close(got[0], wanted[0])
        torch.testing.assert_close(got, wanted, rtol=0.05, atol=0.1)


@pytest.mark.parametrize(
    "autocast", [functools.partial(torch.autocast, "cpu"), autocast_as_on_cuda], ids=["cpu", "cuda"]
)
def test_under_autocast_each_norm_runs_a_kernel_with_the_originals_dtypes(autocast):
    for stock in nn.LayerNorm(24), nn.RMSNorm(24), Spelt(spellings.twice):
        norm, x = patched(randomised(stock)), torch.randn(900, 24).bfloat16()
        survey._proofs.clear()  # no torch changes its rules as this test does
        with autocast():
            with counting() as ran, strict():
                got = outputs_and_gradients(norm, x, parameters=norm.parameters())
            wanted = outputs_and_gradients(stock, x, parameters=stock.parameters())
        assert sorted(ran.values()) == [1, 1] and [t.dtype for t in got] == [t.dtype for t in wanted]
        torch.testing.assert_close(got[:2], wanted[:2], rtol=0.02, atol=0.02)
    survey._proofs.clear()


def test_the_report_does_not_say_replaced_where_no_kernel_will_run():
    model = nn.Sequential(nn.RMSNorm(24, device="meta"), nn.RMSNorm(24))
    model[1].compile()
    report = patch(model)
    assert not report.replaced and "neither on the CPU" in report.left["0"] and "compiled" in report.left["1"]
    model[0].to_empty(device="cpu").reset_parameters()
    assert_same(model[0], nn.RMSNorm(24), torch.randn(3, 24))


def test_a_call_that_is_not_proved_is_counted_with_the_reason():
    norm, before = patched(Spelt(spellings.twice)), Counter(fallback_counts())
    norm(torch.randn(3, 24).double())
    (reason,) = Counter(fallback_counts()) - before
    assert reason.startswith("Spelt is not proved for a call") and "float64" in reason


IS_LOGGING = False


def is_logging():
    return IS_LOGGING


def test_a_branch_that_a_flag_turns_off_does_not_count_until_the_flag_changes(monkeypatch):
    class Norm(nn.Module):
        def forward(self, x):
            if self.training or is_logging():
                log.append(x)
            return rms(x)

    norm, log, x = Norm().eval(), [], torch.randn(3, 64)
    assert patch(norm).replaced
    assert_same(norm, rms, x)
    norm.train()(x)
    assert_same(norm.eval(), rms, x)
    monkeypatch.setitem(globals(), "IS_LOGGING", True)
    norm(x)
    assert len(log) == 2


def test_an_f32_x_with_a_narrow_weight_and_result_runs_a_kernel():
    def as_in_t5(m, x, _):
        return m.gamma * rms(x.float()).to(m.gamma.dtype)

    norm, x = patched(stock := randomised(Spelt(as_in_t5)).half()), torch.randn(3, 24)
    with strict():
        torch.testing.assert_close(norm(x), stock(x), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("make", [lambda: patched(nn.LayerNorm(24)), lambda: AddLayerNorm(24)], ids=["patched", "add"])
def test_the_size_of_each_call_decides_whether_it_is_small(make):
    norm = make()
    for rows in (2, 3, 2000, 3000, 2, 2000):
        with counting() as ran:
            norm(*[torch.randn(rows, 24)] * (1 + isinstance(norm, AddLayerNorm)))
        assert sum(ran.values()) == (rows > 100)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(24))

    def forward(self, x):
        return self.weight * rms(x.float()).to(x.dtype)


CHANGES = {
    "a new dict of parameters": lambda m: vars(m).update(_parameters={"weight": nn.Parameter(torch.randn(24))}),
    "a tensor in front of the parameter": lambda m: vars(m).update(weight=torch.randn(24)),
    "a forward for the subclass": lambda m: setattr(type(m), "forward", lambda self, x: x * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_behind_the_modules_back_counts(change):
    norm, x = patched(type("Subclass", (Llama,), {})()), torch.randn(3, 24)
    norm(x), norm(x)
    CHANGES[change](norm)
    torch.testing.assert_close(norm(x), type(norm).forward(norm, x))


def test_another_formula_for_another_dtype_is_not_taken_for_the_same():
    def by_dtype(m, x, _):
        v = x.float().square().mean(-1, keepdim=True)
        return (x * (v + 1e-6).rsqrt() if x.dtype == torch.float32 else x / (v.sqrt() + 1e-6)).to(x.dtype) * m.gamma

    norm, x = patched(stock := Spelt(by_dtype)).bfloat16(), torch.randn(3, 24).bfloat16() * 1e-4
    assert torch.equal(norm(x), stock.bfloat16()(x))


def test_an_input_that_needs_no_gradient_may_be_overwritten():
    def gradient(norm):
        h = x.clone()
        h += norm(h)
        return torch.autograd.grad(h.square().sum(), norm.weight)

    norm, x = patched(stock := Llama()), torch.randn(4, 24)
    with strict():
        torch.testing.assert_close([gradient(norm), gradient(norm)], [gradient(stock)] * 2)


def test_the_report_knows_who_goes_round_a_module():
    layer = nn.TransformerEncoderLayer(32, 4, batch_first=True)
    assert len(patch(layer).replaced) == 2 and "enable()" in patch(layer.eval()).left["norm1"]
    layer.norm1.forward = torch.neg
    assert "replaced its forward" in patch(layer.train()).left["norm1"]
