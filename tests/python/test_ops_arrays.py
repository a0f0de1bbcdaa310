"""normkiln.ops and normkiln.load."""

import copy
import ctypes
import gc
import inspect
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from op_support import EPS, NARROW, SHIPPED, as_tuple, assert_near, assert_outputs, generate, inputs_of
from torch_support import counting

import normkiln
import normkiln.torch
from normkiln import ops

X = np.random.default_rng(0).standard_normal((2, 3, 8), np.float32)


def to_torch(array):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.view(np.uint8)).view(dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_op_computes_its_formula_on_dlpack_tensors(name, dtype):
    inputs = inputs_of(name, dtype)
    assert_outputs(name, inputs, tuple(map(to_torch, as_tuple(getattr(ops, name)(*inputs, EPS)))))


def test_inputs_go_by_position_or_name_and_a_default_may_be_left_out():
    wanted = ops.rms_norm_llama(X, np.ones(8, np.float32), EPS)
    for got in ops.rms_norm_llama(X, None, EPS), ops.rms_norm_llama(eps=EPS, x=X, threads=2):
        np.testing.assert_array_equal(got, wanted)
    _, q, scale = ops.add_rms_norm_f8(X, X, eps=EPS, normalized_rank=2)
    assert (q.dtype, scale.shape) == (ml_dtypes.float8_e4m3fn, (2, 1, 1))


def test_the_ops_describe_themselves_and_survive_copies():
    assert set(SHIPPED) < set(dir(ops))
    assert "rms_norm_llama_backward" in dir(ops) and "layer_norm_i8_backward" not in dir(ops)
    signature = "(x, gate, weight=None, eps=<required>, *, normalized_rank=1, threads=1, out=None)"
    assert str(inspect.signature(ops.gated_rms_norm)) == signature
    assert "linear attention" in ops.gated_rms_norm.__doc__
    assert pickle.loads(pickle.dumps(ops.layer_norm_i8)) is copy.deepcopy(ops.layer_norm_i8) is ops.layer_norm_i8


@pytest.mark.parametrize(
    "error, message, given, named",
    [
        (TypeError, "is missing eps", (X, X), {}),
        (TypeError, "has no input wieght", (X, X), {"wieght": X, "eps": 0}),
        (TypeError, "got x twice", (X, X), {"x": X, "eps": 0}),
        (TypeError, "takes 4 inputs", (X, X, None, 0, 1), {}),
        (TypeError, "eps is a NoneType", (X, X, None, None), {}),
        (TypeError, "weight is a float", (X, X, EPS, EPS), {}),
        (TypeError, "x has dtype int8", (X.astype("b"), X, None, 0), {}),
        (TypeError, "residual has dtype float16; expected float32", (X, X.astype("e"), None, 0), {}),
        (normkiln.ShapeMismatch, r"weight has shape \(7\)", (X, X, X[0, 0, :7], 0), {}),
        (normkiln.ShapeMismatch, "normalized_rank is 4", (X, X, None, 0), {"normalized_rank": 4}),
        (NotImplementedError, "f64", (X.astype("d"), X, None, 0), {}),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(error, message, given, named):
    with pytest.raises(error, match=message):
        ops.add_rms_norm_f32(*given, **named)


def test_a_backward_takes_the_sum_in_the_place_of_its_addends():
    inputs = inputs_of("add_rms_norm_f32", torch.bfloat16)
    dy, wide = torch.randn_like(inputs[0]), [t.double().requires_grad_() for t in inputs]
    total, _ = ops.add_rms_norm_f32(*inputs, EPS)
    got = ops.add_rms_norm_f32_backward(sum=total, weight=inputs[2], eps=EPS, dy=dy)
    wanted = torch.autograd.grad(SHIPPED["add_rms_norm_f32"][2](None, *wide)[1], wide, dy.double())
    for gradient, like, value in zip(map(to_torch, got), inputs, wanted, strict=True):
        assert gradient.dtype == like.dtype
        assert_near(gradient, value, like.dtype)
    assert ops.add_rms_norm_f32_backward(sum=total, eps=EPS, dy=dy)[2] is None
    with pytest.raises(ValueError, match="sum is absent"):
        ops.add_rms_norm_f32_backward(eps=EPS, dy=dy)


@pytest.fixture(scope="module")
def with_either(tmp_path_factory):
    op = json.loads((Path(__file__).resolve().parents[1] / "either/add_norm.json").read_text())
    return normkiln.load(generate(tmp_path_factory.mktemp("either") / "lib.so", op, dtypes="f16", quickly=True))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_results_like_an_either_input_have_its_dtype(with_either, dtype):
    x, residual = np.ones((2, 9), np.float16), np.full((2, 9), 2**-12, dtype)
    total, y = with_either.add_norm(x, residual, None, 0)
    np.testing.assert_array_equal(total, x + residual, strict=True)
    np.testing.assert_array_equal(y, x, strict=True)
    dx, dresidual, _ = with_either.add_norm_backward(sum=total, eps=0, dsum=total, dy=0 * y)
    np.testing.assert_array_equal(dx, x, strict=True)
    np.testing.assert_array_equal(dresidual, total, strict=True)
    assert dir(with_either) == ["add_norm", "add_norm_backward"]


def test_either_tensors_of_two_dtypes_are_refused(with_either):
    x = np.ones(9, np.float16)
    with pytest.raises(ValueError, match="dsum has dtype f16, but sum has dtype f32"):
        with_either.add_norm_backward(sum=x.astype(np.float32), eps=0, dsum=x, dy=x)


ABOUT = '""" + exit() + """ \\ {0} %s'


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Each has an op called add_layer_norm: that of the first doubles an i8 tensor, and that of the second triples."""
    folder = tmp_path_factory.mktemp("two libraries")
    op = {"name": "add_layer_norm", "about": ABOUT, "outputs": {"y": "element"}}
    op["inputs"] = {"x": "element", "q": {"kind": "element", "dtype": "i8"}}
    return [generate(folder / f"lib{n}.so", op | {"formula": [f"y = x + {n} * q"]}, passes="forward") for n in (2, 3)]


def factor_of(library):
    return library.add_layer_norm(np.zeros(1, np.float32), torch.ones(1, dtype=torch.int8)).item()


def test_two_libraries_keep_their_own_ops_of_one_name(libraries, monkeypatch):
    monkeypatch.chdir(libraries[0].parent)
    two, three = normkiln.load("lib2.so"), normkiln.load(libraries[1])
    assert (factor_of(two), factor_of(three), dir(two)) == (2, 3, ["add_layer_norm", "add_layer_norm_backward"])
    assert two.add_layer_norm.__doc__ == ABOUT
    in_torch = [normkiln.torch.load(library).add_layer_norm for library in libraries]
    monkeypatch.chdir("/")
    with counting() as ran:
        results = [op(torch.zeros(1), torch.ones(1, dtype=torch.int8)) for op in pickle.loads(pickle.dumps(in_torch))]
    assert (results, ran) == ([2, 3], {"ops.add_layer_norm_forward": 2})
    assert factor_of(pickle.loads(pickle.dumps(two))) == 2


def test_only_the_pass_that_a_library_lacks_runs_as_the_formula(libraries):
    x = torch.zeros(4, requires_grad=True)
    with counting() as ran:
        y = normkiln.torch.load(libraries[0]).add_layer_norm(x, torch.ones(4, dtype=torch.int8))
        y.sum().backward()
    assert (y.tolist(), x.grad.tolist(), ran) == ([2] * 4, [1] * 4, {"ops.add_layer_norm_forward": 1})


def test_a_file_that_was_written_again_gives_its_new_kernels(libraries, tmp_path):
    loaded = []
    for library in libraries:
        (tmp_path / "lib.so").write_bytes(library.read_bytes() + b"not seen before")
        loaded.append(normkiln.load(tmp_path / "lib.so"))
    assert list(map(factor_of, loaded)) == [2, 3]


def test_loading_or_using_the_same_files_again_grows_nothing(libraries, tmp_path):
    tuned = []
    for width in (3, 5):
        entry = {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": width}
        (tmp_path / "tuned.json").write_text(json.dumps({"version": 1, "target": "x86-baseline", "kernels": [entry]}))
        tuned.append(tmp_path / f"libtuned{width}.so")
        options = ["--targets", "x86-baseline", "--ops", "layer_norm", "--dtypes", "f32", "--passes", "forward"]
        subprocess.run([os.environ["NORMKILN_GEN"], tmp_path / "tuned.json", *options, "-o", tuned[-1]], check=True)

    def after(turns):
        for _ in range(turns):
            names = [normkiln.use_kernels(path) for path in (*tuned, None)]
            assert names == [[f"layer_norm_forward_f32_baseline_n{width}"] for width in (3, 5)] + [[]]
            with pytest.raises(ValueError, match="no kernel of your own"):
                normkiln.use_kernels(libraries[0])
            normkiln.load(libraries[0])
            normkiln.torch.load(libraries[0])
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:normkiln"), allocated_bytes()

    (mappings, allocated), (later_mappings, later_allocated) = after(2), after(200)
    assert later_mappings == mappings and later_allocated - allocated < 200_000


def allocated_bytes():
    class Statistics(ctypes.Structure):
        _fields_ = [("numbers", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Statistics
    return mallinfo2().numbers[7]  # uordblks


@pytest.mark.parametrize("load", [normkiln.load, normkiln.torch.load])
def test_any_other_file_is_refused_with_a_message(libraries, tmp_path, load):
    good, file = libraries[0].read_bytes(), tmp_path / "lib.so"
    with pytest.raises(FileNotFoundError):
        load(file)
    for content, message in [
        (b"", "not a library that normkiln-gen wrote"),
        (b'{"name": "normkiln_op"}' * 9, "not a library that normkiln-gen wrote"),
        (b"!<arch>\n", "static library"),
        (good[: len(good) // 2], "cut short"),
        (good[:18] + b"\xf3\0" + good[20:], "another processor"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"lib.so: .*{message}"):
            load(file)
    for source, message in [
        ("int other;", "not a library"),
        ("int normkiln_user;", "not a library"),
        ("void normkiln_last_error(void) {}", "it has no list"),
        ("int normkiln_kernel_table_0123456789abcdef_list;", "another version of normkiln"),
    ]:
        subprocess.run([shutil.which("cc"), "-shared", "-xc", "-", "-o", file], input=source.encode(), check=True)
        with pytest.raises(ValueError, match=message):
            load(file)
