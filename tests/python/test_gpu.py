"""check-gpu's Python helpers and the CUDA path of normkiln.torch, as far as they run without a GPU."""

import importlib
import os
import re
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
    return importlib.import_module


def test_the_check_of_the_integration_passes_on_the_cpu(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_torch.py", "cpu"])
    assert script("gpu_torch").main() == 0
    assert capsys.readouterr().out == "76 passed, 0 failed\n"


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
    outputs = peers.Eager().prepare(problem)()
    problem.verify(outputs)
    with pytest.raises(ValueError, match="is wrong"):
        problem.verify([-output for output in outputs])


ON_PRETENDED_CUDA = """
import ctypes, os, sys, torch, gpu_torch, normkiln._native, normkiln.torch
pretence = ctypes.CDLL(sys.argv[1])
normkiln._native.load_torch(os.fsencode(sys.argv[1]))
sys.argv[1] = "cpu"
gpu_torch.WIDTHS = (24,)
gpu_torch.main()
print(pretence.count_launches(True), "on the stream,", pretence.count_launches(False), "elsewhere")

normkiln.torch.enable()
print(torch.native_layer_norm(torch.ones(2, 8).half(), [8], None, None, 1e-5)[2].dtype)
pretence.fail_a_launch()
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
    said = re.fullmatch(r"38 passed, 0 failed\n(\d+) on the stream, 0 elsewhere\ntorch.float32\n", run.stdout)
    assert said, run.stdout + run.stderr
    assert int(said[1]) >= 3 * 38  # patch's probes launch too, since every tensor here passes for a GPU's
    assert "RuntimeError: normkiln: layer_norm: launching" in run.stderr
