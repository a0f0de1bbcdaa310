"""The rest of torch keeps working over our kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import both, counting, outputs_and_gradients, randomised, running

import normkiln.torch

NORMS = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
MODULES = {"layer_norm": nn.LayerNorm, "rms_norm": nn.RMSNorm}


@NORMS
def test_gradcheck_and_gradgradcheck(name):
    shapes = [(3, 2, 4), (2, 4), (2, 4)][: 3 if name == "layer_norm" else 2]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def norm(x, *parameters):
        return getattr(F, name)(x, [2, 4], *parameters)

    with running(*both(name)):
        assert torch.autograd.gradcheck(norm, inputs, check_forward_ad=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(norm, inputs, check_fwd_over_rev=True)


def test_autocast_mixes_bf16_with_parameters_in_f32():
    model, x = nn.Sequential(nn.Linear(16, 32), randomised(nn.LayerNorm(32))), torch.randn(8, 16)
    mixed = torch.autocast("cpu", torch.bfloat16)(model)
    with running(*both("layer_norm")):
        ours = outputs_and_gradients(mixed, x, parameters=model[1].parameters())
    stock = outputs_and_gradients(mixed, x, parameters=model[1].parameters())
    assert [tensor.dtype for tensor in ours] == [torch.bfloat16, torch.float32, torch.float32, torch.float32]
    torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.05)


@NORMS
@pytest.mark.parametrize("weight_dim", [None, 0])
def test_vmap_gives_outputs_and_gradients_for_each_sample(name, weight_dim):
    x, weight = torch.randn(3, 5, 8), torch.randn(8) if weight_dim is None else torch.randn(5, 8)
    loss = torch.func.grad_and_value(lambda x, w: getattr(F, name)(x, [8], w).sin().sum(), (0, 1))
    each = torch.vmap(loss, (1, weight_dim))
    with normkiln.torch.enable(), counting() as ran:
        ours = each(x, weight)
    torch.testing.assert_close(ours, each(x, weight))
    assert set(ran) == set(() if name == "rms_norm" else both(name))  # vmap takes RMSNorm apart


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_the_encoder_layer_runs_our_kernel(norm_first, monkeypatch):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first).eval()
    x = torch.randn(2, 9, 32)
    monkeypatch.delattr(F, "layer_norm")  # which the slow path would call
    with torch.no_grad():
        with running("layer_norm_forward"):
            ours = layer(x)
        torch.testing.assert_close(ours, layer(x))


@NORMS
def test_inference_mode_and_checkpoints(name):
    norm, x = randomised(MODULES[name](8)), torch.randn(3, 8)
    stock = outputs_and_gradients(norm, x)
    with running(f"{name}_forward"), torch.inference_mode():
        torch.testing.assert_close(norm(x), stock[0])
    with running(*both(name)):
        ours = outputs_and_gradients(lambda x: torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False), x)
    torch.testing.assert_close(ours, stock)


def normalise_and_count(batch):
    with counting() as ran:
        y = F.layer_norm(torch.stack(batch), [1024])
    return y, ran


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_workers_of_a_data_loader_run_our_kernel():
    x = torch.randn(512, 1024)
    with running("layer_norm_forward"):
        expected = F.layer_norm(x, [1024])
        loader = torch.utils.data.DataLoader(
            x, 256, num_workers=2, collate_fn=normalise_and_count, multiprocessing_context="fork", timeout=60
        )
        ys, counts = zip(*loader, strict=True)
    assert torch.equal(torch.cat(ys), expected)
    assert counts == ({"layer_norm_forward": 1},) * 2
