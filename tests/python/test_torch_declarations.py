"""The native module is built without torch. What it declares of torch is compared here with the installed one."""

import ctypes
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch._decomp import decomposition_table
from torch_support import counting

from normkiln import _native

ROOT, TORCH = Path(__file__).resolve().parents[2], Path(torch.__file__).parent
HEADERS = (TORCH if (TORCH / "include/torch").exists() else Path(sys.prefix)) / "include"  # conda moves them
OURS = ROOT / "python/native/torch"
# The names of the arguments and results, as schemas.h takes them.
OPERATORS = {
    "native_layer_norm": ("x shape weight bias eps", "y mean rstd"),
    "native_layer_norm_backward": ("dy x shape mean rstd weight bias mask", "dx dweight dbias"),
    "_fused_rms_norm": ("x shape weight eps", "y rstd"),
    "_fused_rms_norm_backward": ("dy x shape rstd weight mask", "dx dweight"),
}


def assert_compiles(source):
    folders = ROOT, ROOT / "runtime/include", HEADERS, sysconfig.get_path("include")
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
    assert set(functions) == set(re.findall(r"^  \w+ \*?\(\*(\w+)\)", header, re.M)) - {"free_"}
    del functions["private_wrap"]
    constants = re.findall(r'constant\("(\w+)"', source)
    dtypes = re.findall(r'"(\w+)"', re.search(r"names = \{(.*?)\}", source)[1])
    assert constants and dtypes
    constants += [f"aoti_torch_dtype_{name}" for name in dtypes]
    for later in ("delete_stable_ivalue", "tensor_from_pyobject", "tensor_to_pyobject"):  # from 2.13 and 2.14 on
        if not hasattr(ctypes.CDLL(torch._C.__file__), functions[later]):
            del functions[later]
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


@pytest.mark.parametrize("name", OPERATORS)
def test_a_kernel_reads_the_arguments_of_torchs_schema_and_gives_its_results(name):
    arguments, results = (names.split() for names in OPERATORS[name])
    operator, centres = getattr(torch.ops.aten, name).default, "rms" not in name
    x, dy = torch.randn(2, 3, 8, dtype=torch.float64).unbind()
    x, weight, bias = (t.clone().requires_grad_() for t in (x, *torch.randn(2, 8, dtype=torch.float64)))
    mean = x.mean(1, keepdim=True) * centres
    rstd = ((x - mean).square().mean(1, keepdim=True) + 0.5).rsqrt()
    y = (x - mean) * rstd * weight + bias * centres
    dx, dweight, dbias = torch.autograd.grad(y, [x, weight, bias], dy)
    values = dict(x=x, weight=weight, bias=bias, y=y, mean=mean, rstd=rstd, dy=dy, dx=dx, dweight=dweight, dbias=dbias)
    values |= dict(shape=[8], eps=0.5, mask=[True] * len(results))
    assert len(operator._schema.arguments) == len(arguments)
    operands, wanted = ([values[name] for name in names] for names in (arguments, results))
    # On the CPU, torch has its fused RMSNorm only as a decomposition, and enable() leaves it alone.
    with torch.no_grad():
        torch.testing.assert_close((operator if centres else decomposition_table[operator])(*operands), wanted)
        _native.set_kernel(name, "CPU", True)
        try:
            with counting() as ran:
                torch.testing.assert_close(operator(*operands), wanted)
        finally:
            _native.set_kernel(name, "CPU", False)
    assert sum(ran.values()) == 1
