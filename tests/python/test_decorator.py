"""@normkiln.op: what it writes, its mistakes, and its cache."""

import copy
import errno
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from op_support import EPS, assert_near, layer, stored
from torch_support import both, counting, outputs_and_gradients

import normkiln
from normkiln import Column, Element, Group, Row, _cache, _compiler
from normkiln import functions as f


@normkiln.op
def dit(x: Element, residual: Element, gate: Column, scale: Column = 0, eps: float = EPS):
    """A gated add, and its modulated norm."""
    total = f.stored(residual + gate * x, residual)
    return {"total": f.cast(total, residual), "y": f.layer_norm(total, eps) * (1 + scale)}


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NORMKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def test_it_trains_with_a_residual_in_f32_also_compiled_and_takes_arrays():
    def exact(x, residual, gate, scale):
        total = stored(residual + gate * x, torch.float32)
        return total, layer(total) * (1 + scale)

    inputs = [torch.randn(2, 5, 48).bfloat16(), torch.randn(2, 5, 48), *torch.randn(2, 2, 1, 48).bfloat16()]
    wanted = outputs_and_gradients(exact, *(t.double() for t in inputs))
    for route in torch.compile(lambda *t: dit(*t), backend="aot_eager", fullgraph=True), dit:
        with counting() as ran:
            got = outputs_and_gradients(route, *inputs)
        assert set(ran) == set(both("dit")) and [t.dtype for t in got[:2]] == [torch.float32, torch.bfloat16]
        for result, value in zip(got, wanted, strict=True):
            assert_near(result, value, torch.bfloat16)
    x, residual, gate = (t.float().numpy().astype(str(t.dtype).removeprefix("torch.")) for t in inputs[:3])
    total, _ = dit(x, gate=gate, residual=residual, threads=2, out=(residual, None))
    assert total is residual and np.array_equal(total, got[0].detach().numpy())
    assert pickle.loads(pickle.dumps(dit)) is copy.deepcopy(dit) is dit


def test_ops_from_a_factory_compile_in_turn_and_are_freed():
    def make(size):
        @normkiln.op
        def scaled(x: "Element", g: "Group[size]"):  # noqa: F821
            return f.clamp(x * g, 0)

        return scaled

    x = torch.randn(3, 32)
    for size in 16, 32:
        op, g = make(size), torch.randn(3, 32 // size)
        got = torch.compile(op, backend="eager", fullgraph=True, dynamic=True)(x, g)
        assert torch.equal(got, (x * g.repeat_interleave(size, -1)).relu())
    unused = weakref.ref(make(64))
    assert unused() is None


def test_a_wrong_call_names_the_input():
    x = np.ones((2, 8), np.float32)
    for inputs, message in [
        ((x, x), "dit is missing gate"),
        ((x.astype(int), x, x[0]), "x has dtype int64"),
        ((x, x.astype(float), x[0]), "residual has dtype float64"),
        ((x, [1], x[0]), "residual has no dtype"),
    ]:
        with pytest.raises(TypeError, match=message):
            dit(*inputs)


def saved(function, folder):
    function.save(folder / "op.json")
    return json.loads((folder / "op.json").read_text())


def test_save_writes_an_op_file_as_a_person_would(tmp_path):
    assert saved(dit, tmp_path) == {
        "version": 1,
        "name": "dit",
        "about": "A gated add, and its modulated norm.",
        "inputs": {
            "x": "element",
            "residual": {"kind": "element", "dtype": "either"},
            "gate": "column",
            "scale": {"kind": "column", "default": 0},
            "eps": "scalar",
        },
        "formula": ["total = stored(residual + gate * x, residual)", "y = layer_norm(total, eps) * (1 + scale)"],
        "outputs": {"total": {"kind": "element", "like": "residual"}, "y": "element"},
    }

    @normkiln.op
    def mixed(y: Element, keep: Element, g: Group[32, "e8m0"], v1: Row):  # noqa: F821
        top = f.row_max(y) - (v1 - -2)
        return {"a": f.where(keep, -(y / (top * top)), -np.inf), "b": f.cast(g * v1, "bf16"), "c": -(-v1), "d": y}  # noqa: B002

    file = saved(mixed, tmp_path)
    assert file["formula"] == [
        "d = y",
        "v2 = row_max(y) - (v1 - -2)",
        "a = where(keep != 0, -(y / (v2 * v2)), -(1 / 0))",
        "b = g * v1",
        "c = -(-v1)",
    ]
    assert file["outputs"] == {"a": "element", "b": {"kind": "group", "dtype": "bf16"}, "c": "row", "d": "element"}
    assert file["inputs"]["keep"] == {"kind": "element", "dtype": "bool"}
    assert file["inputs"]["g"] == {"kind": "group", "size": 32, "dtype": "e8m0"}


def test_a_long_sum_is_cut_into_lines_and_every_function_is_the_compilers(tmp_path):
    @normkiln.op
    def lengthy(x: Element):
        unary = [function for function in vars(f).values() if isinstance(function, type(f.exp))]
        return sum([function(x) for function in unary] + [x] * 2000) + f.clamp(f.fma(x, 2, 1), 0, f.min(x, f.max(x, 1)))

    assert max(map(len, saved(lengthy, tmp_path)["formula"])) < 250


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = x ** 2", "no powers"),
        ("y = x if x > 0 else 0", "cannot branch"),
        ("y = max(x, 0)", "cannot branch"),
        ("y = (x > 0) * x", "a comparison stands only"),
        ("y = x.mean()", "have no mean"),
        ("y = x * np.ones(3)", "got a ndarray"),
        ("y = f.exp(f.cast(x, 'f16'))", "only around a result"),
        ("y = f.group_max(x, 48)", "the size of a group"),
        ("y = f.rms_norm(x, w)", "eps is the same for a whole call"),
        ("y = f.stored(x, w)", '"w" is a column'),
        ("y = f.stored(x, 'w')", "also an input's name"),
        ("y = f.cast(f.row_max(x), given)", "only an element is cast"),
        ("y = f.cast(x, 'f8')", "outputs.y.dtype"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, line, message):
    source = f"@normkiln.op\ndef mine(x: Element, w: Column):\n    given, x = x, x + 1\n    {line}\n    return y\n"
    (file := tmp_path / "mine.py").write_text(source + "mine(np.ones(16, 'f'), np.ones(16, 'f'))\n")
    with pytest.raises((TypeError, ValueError, AttributeError), match=message) as raised:
        exec(compile(file.read_text(), file, "exec"), dict(globals()))
    lines = [entry.lineno + 1 for entry in raised.traceback if entry.path == file]
    assert str(raised.value).startswith(f"{file}:4: ") or lines[-1] == 4


SCRIPT = """
import sys, numpy, normkiln
@normkiln.op
def scaled(x: normkiln.Element):
    return x * float(sys.argv[1])
print(scaled(numpy.ones(1, "f"))[0])
"""


def test_processes_compile_once_survive_a_kill_and_then_need_no_compiler(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "gen"
    compiler.write_text(f'#!/bin/sh\necho >>"{log}"\nexec "{os.environ["NORMKILN_GEN"]}" "$@"\n')
    compiler.chmod(0o700)
    environment = os.environ | {"NORMKILN_CACHE_DIR": str(tmp_path / "cache"), "NORMKILN_GEN": str(compiler)}
    environment |= {"TMPDIR": str(tmp_path)}

    def start(factor):
        command = [sys.executable, "-c", SCRIPT, factor]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)

    with start("2") as killed:
        while not log.exists() and killed.poll() is None:
            time.sleep(0.01)
        os.killpg(killed.pid, signal.SIGKILL)
    assert [run.communicate()[0] for run in [start("2") for _ in range(8)]] == ["2.0\n"] * 8
    assert log.read_text() == "\n\n"
    compiler.unlink()
    assert start("2").communicate()[0] == "2.0\n"
    assert re.search(r"RuntimeError: .*pip install 'normkiln\[compiler\]'", start("3").communicate()[0])


def test_a_folder_that_the_compiler_made_is_fit_for_ops(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("NORMKILN_CACHE_DIR", str(tmp_path / "new"))
    options = "--ops rms_norm --targets x86-baseline --dtypes f32 --passes forward --output libnorm.a".split()
    subprocess.run([_compiler._find(), *options], cwd=tmp_path, umask=0o002, check=True)
    assert [_cache.cached("key", make) for make in (Maker(), bytes)] == [b"library"] * 2 and not recwarn


class Maker:
    calls = 0

    def __call__(self):
        self.calls += 1
        return b"library"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMKILN_CACHE_DIR", str(tmp_path))
    assert _cache.cached("key", Maker()) == b"library"
    return next(tmp_path.glob("*/*"))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(cache, damage):
    cache.write_bytes(damage(cache.read_bytes()))
    make = Maker()
    assert [_cache.cached("key", make), _cache.cached("key", make), make.calls] == [b"library", b"library", 1]


@pytest.mark.parametrize("level", range(2))
def test_nothing_is_loaded_from_a_folder_that_others_can_write(cache, level):
    cache.parents[level].chmod(0o777)
    with pytest.warns(UserWarning, match="others can write"):
        assert _cache.cached("key", lambda: b"new") == b"new"


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_only_loses_the_new_entry(cache, monkeypatch, cause):
    def refuse(*args, **named):
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(UserWarning, match=os.strerror(cause)):
        assert _cache.cached("other", lambda: b"new") == b"new"
    assert _cache.cached("key", lambda: b"new") == b"library" and [*cache.parent.iterdir()] == [cache]


def test_the_least_recently_used_entries_go(cache, monkeypatch):
    monkeypatch.setattr(_cache, "_MOST_BYTES", 60)
    os.utime(cache, (0, 0))
    for key in "ab":
        _cache.cached(key, Maker())
    assert len([*cache.parent.iterdir()]) == 2 and not cache.exists()


def test_the_key_has_the_formula_the_dtypes_the_target_and_the_compiler(monkeypatch):
    keys = []

    def key_of(dtype, factor=2):
        @normkiln.op
        def scaled(x: Element, z: Element):
            return x * z * factor

        with pytest.raises(ZeroDivisionError):
            scaled(np.ones(1, np.float16), np.ones(1, dtype))

    monkeypatch.setattr(_cache, "cached", lambda key, make: keys.append(key) or 1 / 0)
    key_of(np.float16), key_of(np.float16), key_of(np.float32), key_of(np.float16, 3)
    for name, value in ("sources", "other"), ("cpu_target", lambda: "other"):
        monkeypatch.setattr(normkiln._native, name, value)
        key_of(np.float16)
    assert keys[0] == keys[1] and len(set(keys)) == 5


def test_native_is_the_target_that_runs_here(tmp_path):
    dit.save(tmp_path / "dit.json")
    options = "--targets native --dtypes f32 --passes forward --list --output libdit.a".split()
    listed = subprocess.check_output([_compiler._find(), "dit.json", *options], cwd=tmp_path, text=True)
    assert set(re.findall(r"/([\w-]+)\.json: ", listed)) == {normkiln._native.cpu_target()}
