"""patch() replaces what it can prove, and the model stays the user's."""

import contextlib
import copy
import inspect
import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import spellings
import torch
from spellings import IMPOSTORS, NORMS, Spelt
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import HAS_TORCHSCRIPT, both, counting, layout, outputs_and_gradients, randomised

from normkiln.torch import call_counts, disable, enable, patch, unpatch

EVERY_NORM = pytest.mark.parametrize("name", NORMS)


def inputs_for(name, dtype):
    return [torch.randn(NORMS[name][1]).to(dtype) for _ in range(2 if "gated" in name else 1)]


def distance(got, exact):
    return float((got.detach().double() - exact.detach()).norm() / exact.detach().norm())


@EVERY_NORM
def test_a_spelling_is_told_from_the_others_although_its_weights_are_ones_or_zeros(name):
    expected, _, make = NORMS[name]
    stock, xs = make().bfloat16(), inputs_for(name, torch.bfloat16)
    norm = copy.deepcopy(stock)
    assert patch(norm).replaced == {"": expected}
    norm.load_state_dict(randomised(stock).state_dict())
    with counting() as ran, torch.no_grad():
        ours = norm(*xs)
    assert ran == {expected.split(",")[0] + "_forward": 1}
    assert name == "channels" or (ours == stock(*xs)).float().mean() > 0.99  # that one rounds every step


@EVERY_NORM
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", ["contiguous", "rows swapped", "columns apart"])
def test_results_keep_their_layout_and_lose_no_accuracy(name, dtype, order):
    stock, xs = randomised(NORMS[name][2]()).to(dtype), inputs_for(name, dtype)
    if order != "contiguous":
        dims = (0, 1) if order == "rows swapped" else (1, -1)
        xs = [x.transpose(*dims).contiguous().transpose(*dims) for x in xs]
    norm, wide = copy.deepcopy(stock), copy.deepcopy(stock).double()
    patch(norm)
    with counting() as ran:
        ours = outputs_and_gradients(norm, *xs, parameters=norm.parameters())
    theirs = outputs_and_gradients(stock, *xs, parameters=stock.parameters())
    exact = outputs_and_gradients(wide, *(x.double() for x in xs), parameters=wide.parameters())
    assert sorted(ran.values()) == [1, 1] and layout(ours[0]) == layout(theirs[0])
    for got, their, wanted in zip(ours, theirs, exact, strict=True):
        assert got.dtype == their.dtype and distance(got, wanted) <= 1.25 * distance(their, wanted) + 1e-6


@pytest.mark.parametrize("formula", IMPOSTORS, ids=lambda formula: formula.__name__)
def test_an_impostor_is_left_alone_and_the_report_says_why(formula):
    class RMSNorm(Spelt):
        pass

    norm = RMSNorm(formula)
    norm.log, model = {}, nn.Sequential(nn.Linear(4, 24), nn.GELU(), norm)
    norm.gain = lambda: model[0].bias
    states = torch.get_rng_state(), random.getstate()
    report = patch(model)
    assert not report.replaced and list(report.left) == ["2"] and report.left["2"].startswith(IMPOSTORS[formula])
    assert "forward" not in vars(norm) and (norm.group, norm.log, spellings.LOSSES) == (8, {}, [])
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def small_model():
    norms = nn.LayerNorm(24), Spelt(spellings.twice), nn.RMSNorm(24)
    return randomised(nn.Sequential(nn.Linear(24, 24), *norms))


@pytest.fixture
def pair():
    stock = small_model()
    model = copy.deepcopy(stock)
    assert len(patch(model).replaced) == 3
    return model, stock, torch.randn(spellings.ROWS)


def assert_runs(model, stock, x, calls=3):
    with counting() as ran:
        y = model(x)
    assert sum(ran.values()) == calls
    tolerance = 1e-4 if y.dtype.itemsize > 2 else 0.1
    torch.testing.assert_close(y, stock(x), rtol=tolerance, atol=tolerance)


def test_the_report_prints_as_a_table():
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.BatchNorm1d(8))
    lines = str(patch(model)).splitlines()
    assert lines[:2] == [
        "Modules  Class        Such as  Result",
        "      2  LayerNorm    0        replaced by layer_norm",
    ]
    assert lines[2].startswith("      1  BatchNorm1d  3        left: ") and lines[3:] == ["2 replaced, 1 left"]
    with pytest.raises(TypeError, match="model is a dict"):
        patch({})


def test_probing_fires_no_hook_and_counts_no_call_and_hooks_still_fire():
    model, fired = nn.Sequential(Spelt(spellings.gated)), []
    model[0].register_forward_hook(lambda *_: fired.append("own"))
    model[0].gamma.register_hook(lambda _: fired.append("gradient"))
    before = call_counts()
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: fired.append("global")):
        assert patch(model).replaced
        assert not fired and call_counts() == before and model[0].gamma.grad is None
        with counting() as ran:
            model[0].half()(torch.randn(2, 24).half(), gate=torch.randn(2, 24).half()).sum().backward()
    assert fired == ["global", "own", "gradient"] and sum(ran.values()) == 2


def test_patching_twice_is_harmless_and_unpatch_leaves_nothing(pair):
    model, stock, x = pair
    parameters = list(model.parameters())
    assert len(patch(model).replaced) == 3
    assert_runs(model, stock, x)
    assert repr(model) == repr(stock) and list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model[2].forward) == inspect.signature(stock[2].forward)
    unpatch(model)
    assert_runs(model, stock, x, calls=0)
    assert [(type(m), vars(m).keys()) for m in model] == [(type(m), vars(m).keys()) for m in stock]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_a_copy_is_patched_and_has_its_own_parameters(pair):
    model, stock, x = pair
    torch.save(model, file := io.BytesIO())
    twins = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    )
    randomised(model)
    for twin in twins:
        assert_runs(twin, stock, x)
    assert b"normkiln.torch._" not in pickle.dumps(model)
    replica = model[1]._replicate_for_data_parallel()
    replica.weight, replica.bias = stock[1].weight * 1, stock[1].bias * 1
    assert_runs(replica, stock[1], x, calls=1)


def test_later_changes_to_a_module_count(pair):
    model, stock, x = pair
    assert_runs(model, stock, x)
    for each in (model, stock):
        each[1].eps, each[1].bias, each[2].epsilon = 3.0, None, 2.0
        each[3].weight = nn.Parameter(torch.arange(24.0))
    assert_runs(model, stock, x)
    model[2].formula = stock[2].formula = spellings.clamped
    assert_runs(model, stock, x, calls=2)
    assert_runs(model.bfloat16(), stock.bfloat16(), x.bfloat16(), calls=2)
    assert model.to("meta")(x.to("meta", torch.bfloat16)).is_meta


def test_later_changes_to_its_class_or_its_parameters_count():
    class Norm(nn.Module):
        eps = 1e-5

        def forward(self, x):
            return spellings.layer(x, self.eps) + getattr(self, "bias", 0)

    patch(norm := Norm())
    x = torch.randn(3, 64)
    assert_runs(norm, lambda x: Norm.forward(norm, x), x, calls=1)
    Norm.eps = 0.5
    assert_runs(norm, lambda x: Norm.forward(norm, x), x, calls=1)
    norm.bias = nn.Parameter(torch.randn(64))
    assert_runs(norm, lambda x: Norm.forward(norm, x), x, calls=1)


def test_threads_may_share_a_patched_model(pair):
    model, stock, x = pair

    def distance_for(rows):
        with torch.no_grad():
            return max(distance(model(x[:, :n]), stock(x[:, :n])) for n in [rows, rows, 1] * 20)

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(distance_for, [2, 3, 90, 180])) < 1e-5


def test_a_shallow_copy_has_its_own_settings(pair):
    model, stock, x = pair
    twin, other = copy.copy(model[1]), copy.copy(stock[1])
    twin.eps = other.eps = 1.0
    assert_runs(twin, other, x, calls=1)
    unpatch(twin)
    assert_runs(model, stock, x)


@pytest.mark.parametrize("way", [patch, lambda _: enable()], ids=["patch", "enable"])
def test_a_residual_may_be_added_in_place_where_stock_torch_allows_it(way):
    def gradient(norm):
        h = x * 1
        h += norm(h)
        return torch.autograd.grad(h.float().square().sum(), x)[0]

    stock, x = nn.RMSNorm(24).bfloat16(), torch.randn(5, 24).bfloat16().requires_grad_()
    wanted = gradient(stock)
    with disable(), counting() as ran:
        way(norm := copy.deepcopy(stock))
        assert distance(gradient(norm), wanted.double()) < 0.01
    assert set(ran) == set(both("rms_norm"))


@pytest.mark.parametrize("watched", [0, 1], ids=["forward", "backward"])
def test_a_mode_may_cover_one_pass_of_a_checkpoint(pair, watched):
    model, stock, x = pair
    modes = [FlopCounterMode(display=False) if i == watched else contextlib.nullcontext() for i in range(2)]
    with modes[0]:
        loss = checkpoint(model, x.requires_grad_(), use_reentrant=False).sin().sum()
    with modes[1]:
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(stock(x).sin().sum(), x)[0], rtol=1e-3, atol=1e-3)


def test_blocks_that_are_alike_are_compiled_once():
    blocks, graphs = nn.ModuleList([small_model() for _ in range(3)]), []
    patch(blocks)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in blocks:
        torch.compile(block, backend=backend, fullgraph=True)(torch.randn(2, 24))
    assert len(graphs) == 1


def test_calls_that_no_kernel_takes_run_the_original(pair):
    model, stock, x = pair
    assert_runs(model, stock, x[:0], calls=0)
    assert_runs(model[1], stock[1], x[0, :1], calls=0)  # too small for a backward in Python
    with torch.inference_mode():
        assert_runs(model, stock, x[0, 0])
    assert_runs(model[3], stock[3], torch._neg_view(x), calls=0)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model[1](x[..., :5])
    torch.testing.assert_close(model[1](input=x), stock[1](x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_run_our_kernels(pair, reentrant):
    model, stock, x = pair
    x.requires_grad_()
    with counting() as ran:
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    assert sum(n for name, n in ran.items() if "backward" in name) == 3
    torch.testing.assert_close(x.grad, torch.autograd.grad(stock(x).sin().sum(), x)[0], rtol=1e-3, atol=1e-3)


@EVERY_NORM
def test_second_derivatives_are_the_originals(name):
    stock, xs = randomised(NORMS[name][2]()), [x.requires_grad_() for x in inputs_for(name, torch.float32)]
    patch(norm := copy.deepcopy(stock))

    def second(module):
        sources = [*xs, *module.parameters()]
        first = torch.autograd.grad(module(*xs).sin().sum(), sources, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().mean() for gradient in first), sources)

    assert all(distance(*each) < 1e-4 for each in zip(second(norm), second(stock), strict=True))


def operators_of(graph):
    return [str(node.target) for node in graph.nodes if node.op.startswith("call")]


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_original(pair):
    model, stock, x = pair

    def compiled(module):
        graphs = []
        torch.compiler.reset()
        torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
        return operators_of(graphs[0].graph)

    tracers = [
        compiled,
        lambda m: operators_of(torch.export.export(m, (x,)).graph),
        lambda m: operators_of(torch.export.export(m[1], (x,), dynamic_shapes={"input": None}).graph),
        lambda m: str(torch.export.export(m, (x,), strict=True).graph_signature),
        lambda m: operators_of(torch.fx.symbolic_trace(m).graph),
    ]
    if HAS_TORCHSCRIPT:
        tracers += [lambda m: [node.kind() for node in torch.jit.trace(m, x).inlined_graph.nodes()]]
        tracers += [lambda m: torch.jit.script(m[:2]).code]
    for tracer in tracers:
        assert tracer(model) == tracer(stock)
