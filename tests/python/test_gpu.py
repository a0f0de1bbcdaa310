"""check-gpu's Python helpers and the CUDA path of normkiln.torch, as far as they run without a GPU."""

import importlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import normkiln.torch

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_check_of_the_integration_passes_on_the_cpu_for_each_module_and_dtype(script, monkeypatch):
    gpu_torch, verified = script("gpu_torch"), set()
    verify = gpu_torch.Case.verify

    def noted(case, results):
        verify(case, results)
        verified.add((case.name, case.dy.dtype))

    monkeypatch.setattr(gpu_torch.Case, "verify", noted)
    monkeypatch.setattr(normkiln.torch._call, "_LEAST_WORK_TO_TRAIN", 0)  # as on a GPU
    monkeypatch.setattr(sys, "argv", ["gpu_torch.py", "cpu"])
    assert gpu_torch.main() == 0
    assert verified >= set(itertools.product(gpu_torch.MODULES, (torch.float32, torch.bfloat16, torch.float16)))
    assert verified >= {("layer_norm", torch.float64), ("rms_norm", torch.float64)}


def test_that_check_notices_a_stock_kernel_and_a_nan(script):
    case = script("gpu_torch").Case("layer_norm", torch.float32, 8, "cpu")
    with pytest.raises(RuntimeError, match="layer_norm_forward did not run"):
        case.run()
    with normkiln.torch.enable():
        results = case.run()
    results[2][0] = torch.nan
    with pytest.raises(RuntimeError, match="result 2 is wrong"):
        case.verify(results)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_peer_is_timed_only_if_it_is_right(script, name):
    peers = script("gpu_peers")
    problem = peers.Problem(f"{name}:f32:6x40", "cpu")
    copies = problem.copies(cache_bytes=10_000)
    assert len({own.x.data_ptr() for own in copies}) * 6 * 40 * 4 * (2 if name == "forward" else 3) > 20_000
    outputs = peers.Eager().prepare(problem)(copies[-1])()
    problem.verify(outputs)
    with pytest.raises(peers.harness.Unfit, match="is wrong"):
        problem.verify([-output for output in outputs])


ON_PRETENDED_CUDA = """
import ctypes, os, sys, torch, gpu_torch, normkiln._native, normkiln.torch
pretence = ctypes.CDLL(sys.argv[1])
normkiln._native.load_torch(os.fsencode(sys.argv[1]))
sys.argv[1] = "cpu"
gpu_torch.WIDTHS, normkiln.torch._call._LEAST_WORK_TO_TRAIN = (24,), 0
run, launched = gpu_torch.Case.run, set()

def counted(case):
    before = pretence.count_launches(True)
    results = run(case)
    assert pretence.count_launches(True) - before >= 2, f"a pass of {case.name} launched nothing on the current stream"
    launched.add(case.name)
    return results

gpu_torch.Case.run = counted
assert gpu_torch.main() == 0
assert launched == set(gpu_torch.MODULES)
assert pretence.count_launches(False) == 0, "a kernel ran on another stream or device"

normkiln.torch.enable()
assert torch.native_layer_norm(torch.ones(2, 8).half(), [8], None, None, 1e-5)[2].dtype == torch.float32
pretence.fail_a_launch(221)  # the driver has no compiler
assert normkiln.torch.AddRMSNorm(8)(torch.ones(8), torch.ones(8))[1].tolist() == [2] * 8
assert any("has no kernel" in reason for reason in normkiln.torch.fallback_counts())
print("Now a launch fails")
pretence.fail_a_launch(719)
torch.layer_norm(torch.ones(8), [8])
"""


@pytest.mark.skipif("NORMKILN_STAND_IN" not in os.environ, reason="this build has no stand-in CUDA driver")
def test_the_cuda_path_runs_on_the_current_stream_under_the_stand_in_driver(tmp_path):
    driver, libraries, pretence = (
        Path(os.environ["NORMKILN_STAND_IN"]),
        Path(torch.__file__).parent / "lib",
        tmp_path / "p",
    )
    build = [
        "c++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{ROOT}",
        ROOT / "tests/python/pretend_cuda.cpp",
        "-o",
        pretence,
    ]
    subprocess.run([*build, "-Wl,--no-as-needed", driver, f"-L{libraries}", "-ltorch_cpu"], check=True)
    run = subprocess.run(
        [sys.executable, "-c", ON_PRETENDED_CUDA, pretence],
        cwd=ROOT / "scripts",
        env={**os.environ, "LD_LIBRARY_PATH": str(driver.parent)},
        capture_output=True,
        text=True,
    )
    assert run.stdout.endswith("Now a launch fails\n"), run.stdout + run.stderr
    assert "RuntimeError: normkiln: layer_norm: launching" in run.stderr
