"""Two processes, with enable() and with patch(), get the gradients of the whole batch."""

import datetime

import pytest
import spellings
import torch
from torch import nn
from torch_support import both, counting, randomised

from normkiln.torch import disable, enable, patch


def problem():
    torch.manual_seed(0)
    norms = nn.LayerNorm(24), nn.RMSNorm(24), spellings.Spelt(spellings.twice)
    return randomised(nn.Sequential(nn.Linear(8, 24), *norms)), torch.randn(2, 900, 8)


def with_ddp(model, x, mesh):
    vars(model)["keeps"] = parallel = nn.parallel.DistributedDataParallel(model)  # until the backward
    return parallel(x[mesh.get_rank()])


def with_fsdp(model, x, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
    return model(x[mesh.get_rank()])


def with_dtensor(model, x, mesh):
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    return distribute_module(model, mesh)(distribute_tensor(x, mesh, [Shard(0)])).full_tensor()


def worker(rank, folder):
    patience = datetime.timedelta(minutes=2)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", patience, rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    stock, x = problem()
    wanted = torch.autograd.grad(stock(x).sin().mean(), list(stock.parameters()))
    for way, patches in [(with_ddp, False), (with_ddp, True), (with_fsdp, True), (with_dtensor, False)]:
        model = problem()[0]
        assert not patches or len(patch(model).replaced) == 3
        with disable() if patches else enable(), counting() as ran:
            y = way(model, x, mesh)
            y.sin().mean().backward()
        assert set(ran) == {*both("layer_norm"), *both("rms_norm")} and ran["rms_norm_backward"] == 1 + patches
        gradients = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
        torch.testing.assert_close(gradients, wanted)
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_ddp_fsdp_and_dtensor_run_our_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    other = torch.multiprocessing.spawn(worker, (str(tmp_path),), join=False, daemon=True)
    worker(1, tmp_path)
    assert other.join()
