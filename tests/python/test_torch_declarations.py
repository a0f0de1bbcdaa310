"""The native module is built without torch. What it declares of torch is compared here with the installed one."""

import ctypes
import functools
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch._decomp import decomposition_table

import normkiln.torch
from normkiln import _native

ROOT, TORCH = Path(__file__).resolve().parents[2], Path(torch.__file__).parent
HEADERS = (TORCH if (TORCH / "include/torch").exists() else Path(sys.prefix)) / "include"  # conda moves them
OURS = ROOT / "python/native/torch"
OPERATORS = pytest.mark.parametrize(
    "name, arguments, results", _native.torch_operators(), ids=[name for name, *_ in _native.torch_operators()]
)


def assert_compiles(source):
    folders = ROOT, HEADERS, sysconfig.get_path("include")
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_error_class_has_the_layout_of_torchs():
    # The whole header takes many times as long to compile as the class with its members' declarations.
    header = (HEADERS / "torch/csrc/Exceptions.h").read_text()
    theirs = re.search(r"^struct python_error\b.*?^};", header, re.M | re.S)[0]
    theirs = re.sub(r"(?<= \{\n).*?(?=^  \}$)", "", theirs.split("\n", 1)[1], flags=re.M | re.S)
    assert_compiles(f"""
#include <cstddef>
#include <type_traits>
#include "python/native/torch/python_error.h"
namespace theirs {{
{re.search(r"^struct python_error .*", header, re.M)[0]}
{theirs}
}}
static_assert(sizeof(python_error) == sizeof(theirs::python_error));
static_assert(std::is_convertible_v<theirs::python_error *, std::exception *>);
#define SAME(member) \\
  static_assert(offsetof(python_error, member) == offsetof(theirs::python_error, member)); \\
  static_assert(std::is_same_v<decltype(python_error::member), decltype(theirs::python_error::member)>);
SAME(type) SAME(value) SAME(traceback) SAME(message)
""")


def test_the_error_class_has_the_name_that_torch_catches():
    for library in (Path(_native.__file__), TORCH / "lib/libtorch_python.so"):
        assert library.read_bytes().count(b"\x0012python_error\x00") > 0, library  # the name in its type_info


def test_the_functions_have_the_types_of_torchs_headers():
    source, header = (OURS / "api.cpp").read_text(), (OURS / "api.h").read_text()
    functions = dict(re.findall(r'find\(torch\.(\w+),\s+"(\w+)"', source))
    assert set(functions) == set(re.findall(r"^  \w+ \(\*(\w+)\)", header, re.M))
    constants = re.findall(r'constant\("(\w+)"', source)
    assert constants
    if not hasattr(ctypes.CDLL(torch._C.__file__), functions["delete_stable_ivalue"]):  # before 2.13
        del functions["delete_stable_ivalue"]
    same = [(f"decltype(TorchApi::{member})", name) for member, name in functions.items()]
    same += [("int32_t (*)()", name) for name in constants]
    checks = "\n".join(f"static_assert(std::is_same_v<{ours}, decltype(&{name})>);" for ours, name in same)
    assert_compiles(f"""
#define USE_CUDA
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>
#include <type_traits>
#include "python/native/torch/api.h"
using namespace normkiln::python;
static_assert(kTorchVersion == TORCH_VERSION_2_10_0);
{checks}
""")


def test_a_handle_points_at_what_python_calls_cdata():
    tensor, size = torch.empty(2, 77), ctypes.c_int64()
    handle = ctypes.byref(ctypes.c_void_p(tensor._cdata))
    assert ctypes.CDLL(torch._C.__file__).aoti_torch_get_size(handle, ctypes.c_int64(1), ctypes.byref(size)) == 0
    assert size.value == 77


def operator(name):
    space, _, short = name.partition("::")
    return getattr(getattr(torch.ops, space), short).default


@OPERATORS
def test_a_kernel_reads_the_arguments_of_its_schema_and_gives_as_many_tensors(name, arguments, results):
    schema, our_names = operator(name)._schema, {"input": "x", "grad_out": "dy"}
    assert arguments == [(str(a.type), our_names.get(a.name, a.name)) for a in schema.arguments]
    assert [str(result.type) for result in schema.returns] == ["Tensor"] * len(results)
    assert [a.N for a in schema.arguments if a.name == "output_mask"] in ([], [len(results)])


def run_ours(name, *operands):
    with normkiln.torch.enable():
        _native.set_kernel(name, "CPU", True)
        try:
            return operator(name)(*operands)
        finally:
            _native.set_kernel(name, "CPU", "rms" not in name)


@OPERATORS
def test_the_results_come_in_torchs_order(name, arguments, results):
    """Schemas do not name results, so their values tell, from torch's own kernel where there is one."""
    names = {argument for _, argument in arguments}
    x, residual, dy, dsum = torch.randn(4, 3, 8, dtype=torch.float64)
    weight, bias = torch.randn(2, 8, dtype=torch.float64, requires_grad=True)
    total = (x + residual if "residual" in names else x).clone().requires_grad_()
    mean = total.mean(1, keepdim=True) * ("rms" not in name)
    rstd = ((total - mean).square().mean(1, keepdim=True) + 0.5).rsqrt()
    y = (total - mean) * rstd * weight + bias * ("rms" not in name)
    dx, dweight, dbias = torch.autograd.grad(y, [total, weight, bias], dy)
    values = dict(x=x, residual=residual, weight=weight, bias=bias, y=y, sum=total, mean=mean, rstd=rstd)
    values |= dict(dy=dy, dsum=dsum, dx=dx + dsum * ("dsum" in names), dweight=dweight, dbias=dbias)
    values |= dict(normalized_shape=[8], eps=0.5, output_mask=[True] * len(results))
    operands = [values[argument] for _, argument in arguments]
    # On the CPU, torch has its fused RMSNorm only as a decomposition, and enable() leaves it alone.
    theirs = decomposition_table[operator(name)] if "rms" in name else operator(name)
    for function in (theirs, functools.partial(run_ours, name)):
        with torch.no_grad():
            given = function(*operands)
        torch.testing.assert_close(given, [values[result] for result in results])
