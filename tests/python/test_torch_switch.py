"""enable, disable, call_counts and record_shapes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch_support import counting

from normkiln.torch import AddLayerNorm, AddRMSNorm, LayerNorm2d, disable, enable, record_shapes


def is_enabled():
    with counting() as ran:
        F.layer_norm(torch.ones(2), [2])
    return ran == {"layer_norm_forward": 1}


def test_calls_act_at_once_and_do_not_add_up():
    assert not is_enabled()
    enable()
    enable()
    assert is_enabled()
    disable()
    assert not is_enabled()
    disable()


def test_a_block_brings_back_the_state_from_before_even_after_an_error():
    with pytest.raises(KeyError), enable():
        with disable():
            assert not is_enabled()
        with enable():
            assert is_enabled()
        assert is_enabled()
        raise KeyError
    assert not is_enabled()


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
@pytest.mark.parametrize("first, then", [(enable, disable), (disable, enable)])
def test_a_backward_may_follow_a_switch(norm, first, then):
    x = torch.randn(3, 8, requires_grad=True)
    with first():
        loss = norm(x, [8]).sin().sum()
    with then():
        loss.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(norm(x, [8]).sin().sum(), x)[0])


def test_cuda_is_replaced_only_on_request():
    def is_ours():
        table = torch._C._dispatch_dump("aten::native_layer_norm").splitlines()
        return any(line.startswith("CUDA: registered at normkiln") for line in table)

    with enable():
        assert not is_ours()
        if torch.version.cuda is None:
            with pytest.raises(RuntimeError, match="built for CUDA"):
                enable(cuda=True)
        else:
            with enable(cuda=True):
                assert is_ours() and is_enabled()
        assert not is_ours() and is_enabled()


def test_recorded_shapes_are_those_of_the_block_with_the_most_work_first(tmp_path):
    x = torch.randn(2, 6, 5, 8, requires_grad=True)
    with record_shapes(tmp_path / "outer.json"):
        F.layer_norm(x[0, 0], [8])
        with record_shapes(tmp_path / "shapes.json"):
            for _ in range(4):
                F.rms_norm(x.bfloat16(), [5, 8])
            for _ in range(3):
                LayerNorm2d(6).requires_grad_(False)(x.detach())
            AddRMSNorm(8, elementwise_affine=False)(x[0], x[1])[0].sum().backward()
    assert not is_enabled()
    plain = {"dtype": "f32", "pass": "forward", "op": "layer_norm"}
    added = plain | {"op": "rms_norm", "residual": True, "parameters": "none"}
    shapes = [
        {"rows": 12, "width": 40, "dtype": "bf16", "pass": "forward", "op": "rms_norm", "parameters": "none"},
        {"rows": 80, "width": 6, **plain, "pixels": 40, "statistics": "none"},
        {"rows": 30, "width": 8, **added},
        {"rows": 30, "width": 8, **added, "pass": "backward"},
    ]
    assert json.loads((tmp_path / "shapes.json").read_text()) == {"version": 1, "shapes": shapes}
    first = {"rows": 5, "width": 8, **plain, "parameters": "none"}
    assert json.loads((tmp_path / "outer.json").read_text())["shapes"] == [*shapes, first]


def test_the_tuner_reads_the_recorded_shapes(tmp_path):
    x = torch.randn(2, 16, 8, 24)
    with record_shapes(tmp_path / "shapes.json"), torch.no_grad():
        F.layer_norm(x, [24]), F.rms_norm(x, [24]), AddLayerNorm(24)(x, x), LayerNorm2d(16)(x)
    tune = [os.environ["NORMKILN_COMMAND"], *"tune --shapes-file shapes.json --budget 1s --out my.json".split()]
    table = subprocess.run(tune, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert table.count("256x24") == 3 and table.count("2x16x192") == 1


def test_a_path_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    for path, message in [(tmp_path, "not a regular file"), (tmp_path / "no/shapes.json", "no is not a folder")]:
        with pytest.raises(ValueError, match=message):
            record_shapes(path)
    assert not is_enabled()


def test_a_script_needs_no_block_and_prints_no_warning(tmp_path):
    script = """
import torch, normkiln.torch
normkiln.torch.enable()
normkiln.torch.record_shapes("shapes.json")
torch.nn.LayerNorm(8)(torch.ones(3, 8))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert [shape["rows"] for shape in json.loads((tmp_path / "shapes.json").read_text())["shapes"]] == [3]


def test_a_recording_without_shapes_says_why(tmp_path):
    with pytest.warns(UserWarning, match=r"has no shapes.*patch\(model\)"), record_shapes(tmp_path / "shapes.json"):
        torch.ones(3, 8).square().mean(-1).rsqrt()


@pytest.mark.parametrize("call", ["enable()", "patch(torch.nn.LayerNorm(8))"])
def test_a_bad_variable_is_an_error_that_names_it(call):
    command = [sys.executable, "-c", f"import torch, normkiln.torch; normkiln.torch.{call}"]
    run = subprocess.run(command, env={**os.environ, "NORMKILN_MAX_ISA": "avx-2"}, capture_output=True, text=True)
    assert run.returncode != 0 and 'NORMKILN_MAX_ISA is "avx-2"' in run.stderr


def flags_of_mappings(address=None):
    found = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    return [flags.split() for start, end, flags in found if not address or int(start, 16) <= address < int(end, 16)]


def test_a_request_for_huge_pages_ends_with_the_call_on_any_thread_and_can_be_turned_off(monkeypatch):
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    on_request = modes.exists() and "[madvise]" in modes.read_text()
    x, results = torch.ones(1024).expand(12 * 1024, 1024), []

    def was_requested():  # a withdrawn request leaves its opposite. The heap may have pages for some results
        before = sum("hg" in flags for flags in flags_of_mappings())
        results.extend(F.layer_norm(x, [1024]) for _ in range(4))
        assert sum("hg" in flags for flags in flags_of_mappings()) == before
        return any("nh" in flags_of_mappings(y.data_ptr() + y.nbytes // 2)[0] for y in results[-4:])

    with enable(), ThreadPoolExecutor() as other_thread:
        assert was_requested() == other_thread.submit(was_requested).result() == on_request
        monkeypatch.setenv("NORMKILN_HUGE_PAGES", "0")
        assert not was_requested()
