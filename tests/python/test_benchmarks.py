"""The benchmarks run and verify, on tiny tensors and with eager torch in the place of torch.compile."""

import contextlib
import importlib
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return importlib.import_module("harness")


@pytest.fixture
def run(harness, monkeypatch, capfd):
    """Runs a benchmark with some of its globals replaced, and gives the rows of its tables."""
    race = harness.race
    monkeypatch.setattr(harness, "race", lambda calls, _, **options: race(calls, 0, **options | {"turn": 0}))
    monkeypatch.setattr(harness, "FEWEST_TURNS", 1)

    def run(name, *flags, **replaced):
        module = importlib.import_module(name)
        for key, value in replaced.items():
            monkeypatch.setattr(module, key, value)
        monkeypatch.setattr(sys, "argv", [name, *flags])
        assert not module.main()
        return [line[2:-2].split(" | ") for line in capfd.readouterr().out.splitlines() if line.startswith("| ")]

    return run


def is_speed_up(cell):
    return re.fullmatch(r"\d+\.\d\d×", cell)


def test_contenders_take_turns_inside_their_context_and_figures_are_for_one_call(harness):
    log, costs = [], {"ours": 10, "peer": 30}

    @contextlib.contextmanager
    def around(name):
        log.append(name)
        yield

    spent = []

    def clock(call, repeats):
        assert call() == log[-1]
        spent.append(costs[call()] * repeats)
        return spent[-1]

    calls = {"ours": lambda: "ours", "peer": lambda: "peer"}
    times, counts = harness.race(calls, 0, clock, turn=60, around=around, counter=lambda: 2 * sum(spent))
    assert times.medians() == costs and counts.medians() == {"ours": 20, "peer": 60}
    assert times.median_speed_up("peer") == 3
    assert spent[-2:] == [60, 60]
    assert set(zip(log[::2], log[1::2], strict=True)) == {("ours", "peer"), ("peer", "ours")}


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_wrong_result_or_a_stock_kernel_is_refused(harness, wrong):
    x = torch.ones(4)
    with pytest.raises(harness.Unfit, match="peer is wrong on result 1"):
        harness.verify("peer", (x, torch.tensor([1, 1, 1, wrong])), (x, x), torch.float32)
    with pytest.raises(harness.Unfit, match="ours ran 0 of normkiln's kernels, not 1"):
        harness.run_counted("ours", lambda: torch.layer_norm(x, [4]), 1)


def test_the_benchmark_of_modules_runs(run):
    _, *rows = run("modules", ROWS=[(2, 24)], IMAGES=(1, 24, 2, 3))
    assert rows and all(is_speed_up(cell) for row in rows for cell in row[2:])


def test_the_benchmark_of_layer_norm_runs(run):
    children = []
    subprocess = types.SimpleNamespace(run=lambda command, **_: children.append(command))
    means = {row[0]: row[1:] for row in run("layer_norm", SHAPES=[(2, 24)], subprocess=subprocess)}
    assert all(map(is_speed_up, means["torch eager"] + means["torch.compile"]))
    [(title, *cells)] = run("layer_norm", *children[0][2:])
    assert "THP" in title and all(map(is_speed_up, cells))


def test_the_benchmark_of_models_runs(run):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    def load(_):
        return Model(nn.Linear(24, 24), nn.RMSNorm(24, 1e-5)), {"x": torch.randn(8, 24)}

    _, *rows = run("models", "tiny", "--steps", "prefill,decode,train", load=load)
    assert [row[1] for row in rows] == ["prefill", "train"]
    assert all(is_speed_up(row[3]) and is_speed_up(row[5]) for row in rows)


def test_the_benchmark_of_ops_runs(run, tmp_path):
    ops = importlib.import_module("ops")
    names = [name for name, op in ops.OPS.items() if not op.formula] + ["l2_norm"] * ("NORMKILN_GEN" in os.environ)
    inductor = {
        "cpu_vec_isa": types.SimpleNamespace(pick_vec_isa=lambda: "none"),
        "run_and_get_code": lambda call: (call(), ["at::vec::"]),
        "cache_dir": lambda: tmp_path,
    }
    flags = "--ops", *names, "--dtypes", "bf16"
    rows = run("ops", *flags, SIZES={"tiny": (2, 3, 256)}, keep_freed_memory=list, **inductor)
    assert {row[0] for row in rows} >= {*names, "Shipped"}


def test_the_means_for_large_tensors_leave_out_the_small_ones(harness, capfd):
    def times(speed_up):
        return {harness.OURS: 1, harness.COMPILED: speed_up, harness.EAGER: 1}

    gains = {"row": 8, "cache": 4, "memory": 2}
    importlib.import_module("ops").summarise({("rms_norm_llama", "f32", s, "forward"): times(gains[s]) for s in gains})
    output = capfd.readouterr().out
    assert "| Shipped | All | forward | 4.00× |" in output
    assert "| Shipped | At least 262144 elements | forward | 2.00× |" in output
