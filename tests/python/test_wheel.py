"""The two wheels in a new environment, used from outside the checkout.

They are those in NORMKILN_DIST, where scripts/release sets that. Otherwise pip builds them, narrowed for speed.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
KERNEL = {"op": "layer_norm", "pass": "forward", "dtypes": ["f32"], "width": 43, "schedule": {}}
RELEASE = os.environ.get("NORMKILN_DIST")
NARROW = ["--targets", "x86-baseline", "--dtypes", "f32"]


class Place:
    """The environment has the wheels alone, and borrows NumPy and torch from this one."""

    def __init__(self, folder):
        self.folder = folder
        kept = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NORMKILN", "CMAKE"))
        }
        self.variables = kept | {"PATH": f"{folder}/env/bin:{kept['PATH']}", "NORMKILN_MAX_ISA": "baseline"}

    def run(self, *words, status=0, **variables):
        run = subprocess.run(words, cwd=self.folder, env=self.variables | variables, capture_output=True, text=True)
        assert run.returncode == status, run.stdout + run.stderr
        return run.stdout if status == 0 else run.stderr

    def python(self, script):
        return self.run("python", "-c", script)


def build(project, folder, **options):
    flags = [f"--config-settings=cmake.define.NORMKILN_{name}={value}" for name, value in options.items()]
    work = f"--config-settings=build-dir={folder}/{project.name}/wheel"
    return subprocess.Popen([sys.executable, "-m", "pip", "wheel", "--no-deps", work, *flags, project], cwd=folder)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = Place(folder := tmp_path_factory.mktemp("a wheel"))
    if RELEASE:
        for wheel in Path(RELEASE).glob("*.whl"):
            shutil.copy(wheel, folder)
    else:
        (folder / "my.json").write_text(json.dumps({"version": 1, "target": "x86-baseline", "kernels": [KERNEL]}))
        narrowed = {
            "CACHE_DIR": os.environ.get("NORMKILN_CACHE_DIR") or folder / "cache",
            "SCHEDULES": folder / "my.json",
            "TARGETS": "x86-baseline",
            "DTYPES": "f32",
            "PASSES": "forward",
            "OPS": "layer_norm,rms_norm,rms_norm_gemma",
        }
        halide = os.environ.get("NORMKILN_HALIDE_ROOT", "")
        builds = [
            build(SOURCE, folder, GEN=os.environ["NORMKILN_GEN"], **narrowed),
            build(SOURCE / "python/compiler", folder, HALIDE_ROOT=halide, **narrowed),
        ]
        assert [process.wait() for process in builds] == [0, 0]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    next(folder.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(site.getsitepackages()[0])
    place.run("python", "-m", "pip", "install", "--no-compile", "--no-index", "--find-links", ".", "normkiln[compiler]")
    place.prefix = Path(place.run("normkiln", "--prefix").strip())
    place.command = place.prefix / "bin/normkiln"  # it starts sooner than pip's script
    return place


def files_of(place, wheel):
    names = zipfile.ZipFile(next(place.folder.glob(f"{wheel}-*.whl"))).namelist()
    return [file for name in names if (file := place.prefix.parents[1] / name).is_file()]


@contextlib.contextmanager
def without(place, wheel):
    """As if it were uninstalled, and quicker."""
    files = files_of(place, wheel)
    for file in files:
        file.rename(f"{file}.away")
    try:
        yield
    finally:
        for file in files:
            Path(f"{file}.away").rename(file)


def link(place, *flags, status=0):
    source = SOURCE / "tests/consumers/op_files/one_op.c"
    return place.run("cc", source, f"-I{place.prefix}/include", f"-L{place.prefix}/lib", *flags, status=status)


def configure(place, library, status=0):
    flags = f"-DCMAKE_PREFIX_PATH={place.prefix}", f"-DLIBRARY={library}"
    return place.run("cmake", "-S", SOURCE / "tests/consumers/op_files", "-B", "in_c", *flags, status=status)


def test_the_wheel_holds_a_typed_package_for_every_python_and_nothing_else(place):
    (wheel,) = place.folder.glob("normkiln-*.whl")
    version = place.run("normkiln", "--version").strip()
    assert wheel.name.startswith(f"normkiln-{version}-cp311-abi3-")
    assert next(place.folder.glob("normkiln_compiler-*.whl")).name.split("-")[1] == version
    names = zipfile.ZipFile(wheel).namelist()
    assert {"normkiln/py.typed", "normkiln/_native.pyi", "normkiln/torch/__init__.py"} <= set(names)
    assert {name.partition("/")[0] for name in names} == {"normkiln", f"normkiln-{version}.dist-info"}


def test_each_wheel_holds_the_kernels_once(place):
    name = re.search(r"layer_norm_forward_f32_baseline\w*", place.run(place.command, "list"))[0].encode()
    for wheel, library in ("normkiln", "libnormkiln_shared.so"), ("normkiln_compiler", "libnormkiln.a"):
        files = [file for file in files_of(place, wheel) if file.suffix != ".md"]
        assert [file.name for file in files if name in file.read_bytes()] == [library]


def test_the_wheels_are_pinned_to_each_other(place):
    version = place.run(place.command, "--version").strip()
    for wheel, other in ("normkiln", "normkiln-compiler"), ("normkiln_compiler", "normkiln"):
        metadata = place.prefix.parents[1] / f"{wheel}-{version}.dist-info/METADATA"
        assert f"Requires-Dist: {other}=={version}" in metadata.read_text()


def test_one_wheel_alone_says_what_to_install(place):
    with without(place, "normkiln_compiler"):
        assert "normkiln[compiler]" in place.run(
            place.command, "tune", "--shape", "1x8", "--out", "none.json", status=1
        )
        assert "install-the-wheel-normkiln-compiler" in link(place, "-lnormkiln", "-lm", "-ldl", status=1)
        assert "install-the-wheel-normkiln-compiler" in configure(place, "normkiln::normkiln", status=1)
        configure(place, "normkiln::shared")
    with without(place, "normkiln"):
        (line,) = place.run("normkiln-gen", "--version", status=1).splitlines()
        assert "install normkiln and normkiln-compiler" in line


def test_a_release_needs_no_llvm_and_another_build_has_the_given_schedule(place):
    assert ("libLLVM" in place.run("ldd", place.prefix / "bin/normkiln-gen")) != bool(RELEASE)
    assert ("layer_norm_forward_f32_baseline_n43" in place.run("normkiln", "list")) != bool(RELEASE)


def test_it_runs_without_halide_llvm_or_torch(place):
    script = """
import numpy, normkiln
print(normkiln.layer_norm(numpy.float32([1, 3]), 2, eps=0))
print(open("/proc/self/maps").read())
"""
    result, _, libraries = place.python(script).partition("\n")
    assert result == "[-1.  1.]"
    assert str(place.folder / "env") in libraries
    assert not any(name in libraries for name in ("libHalide", "libLLVM", "libtorch"))


def test_torch_does_what_a_narrowed_build_lacks(place):
    script = """
import torch, normkiln.torch
normkiln.torch.enable()
for dtype in (torch.float32, torch.float64):
    x = torch.tensor([1, 3], dtype=dtype, requires_grad=True)
    y = torch.layer_norm(x, [2], eps=0)
    y.sum().backward()
    print(y.tolist(), x.grad.tolist(), sum(normkiln.torch.call_counts().values()))
"""
    counts = (2, 4) if RELEASE else (1, 1)
    assert place.python(script) == "".join(f"[-1.0, 1.0] [0.0, 0.0] {count}\n" for count in counts)


def test_cmake_finds_the_headers_and_the_libraries(place):
    for library in ("normkiln::normkiln", "normkiln::shared"):
        configure(place, library)
        place.run("cmake", "--build", "in_c")
        place.run("in_c/one_op")


def test_both_libraries_are_found_by_their_names(place):
    link(place, "-lnormkiln", "-lm", "-ldl")
    place.run("./a.out")
    link(place, "-lnormkiln_shared")
    assert "[libnormkiln_shared.so.0]" in place.run("readelf", "-d", "a.out")
    place.run("./a.out", LD_LIBRARY_PATH=f"{place.prefix}/lib")
    for name in ("libnormkiln_shared.so", "libnormkiln_shared.so.0"):
        place.python(f"import ctypes; ctypes.CDLL('{place.prefix}/lib/{name}').normkiln_forward")


def test_another_shared_library_does_not_replace_the_wheels(place):
    (other := place.folder / "other").mkdir()
    place.run("cc", "-shared", "-xc", "/dev/null", "-Wl,-soname,libnormkiln_shared.so.0", "-o", "other/library")
    for name in ("libnormkiln_shared.so", "libnormkiln_shared.so.0"):
        (other / name).symlink_to("library")
    place.run(place.command, "list", LD_LIBRARY_PATH=str(other))
    place.run("python", "-c", "import normkiln", LD_LIBRARY_PATH=str(other), LD_PRELOAD="libnormkiln_shared.so.0")


def test_a_pack_runs_without_the_wheels(place):
    command = [place.command, *"tune --shape 1x8 --pass forward --budget 1h --pack pack --out packed.json".split()]
    with subprocess.Popen(command, cwd=place.folder, env=place.variables, stderr=subprocess.PIPE, text=True) as packing:
        assert any("compiled" in line for line in packing.stderr)
        packing.send_signal(signal.SIGINT)  # which keeps what it has
        packing.communicate()
    listed = place.run(place.command, "list")
    with without(place, "normkiln"):
        assert place.run("pack/normkiln", "list") == listed


def test_an_op_file_is_compiled_and_called_from_numpy_and_torch(place):
    example = place.prefix / "share/normkiln/examples/op_file/my_op.json"
    command = "normkiln-gen", example, *NARROW, "--output", "libmine.so"
    assert '"cc" was not found' in place.run(*command, status=1, PATH=f"{place.folder}/env/bin")
    place.run(*command)
    script = """
import normkiln, normkiln.torch, torch
x, residual, gate = torch.randn(3, 5, 40, requires_grad=True)
weight, total = torch.randn(40), x + residual
wanted = torch.rms_norm(total, [40], weight, 1e-6) * gate.sigmoid()
y = normkiln.torch.load("libmine.so").add_norm_gate(x, residual, gate, weight, 1e-6)[1]
torch.testing.assert_close(y, wanted)
torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(wanted.sum(), x))
arrays = [t.detach().numpy() for t in (x, residual, gate, weight)]
print((normkiln.load("libmine.so").add_norm_gate(*arrays, 1e-6)[1] == y.detach().numpy()).all())
"""
    assert place.python(script) == "True\n"


MODEL = """
import normkiln, normkiln.torch, torch
class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(40))
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)
torch.set_grad_enabled(False)
model, x = torch.nn.Sequential(torch.nn.LayerNorm(40), Norm()), torch.randn(9, 40)
wanted = model(x)
normkiln.torch.patch(model)
"""


def test_a_model_is_recorded_and_tuned_and_then_runs_on_the_tuned_kernels(place):
    place.python(MODEL + "with normkiln.torch.record_shapes('shapes.json'): model(x)")
    place.run("normkiln", "tune", "--shapes-file", "shapes.json", "--budget", "6s", "--out", "tuned.json")
    place.run("normkiln-gen", "tuned.json", *NARROW, "--passes", "forward", "--output", "libtuned.so")
    # Every kernel gives the same bits, so only one that is made to return at once shows that it has run.
    script = """
import os, subprocess
names = normkiln.use_kernels("libtuned.so")
torch.testing.assert_close(model(x), wanted)
print(sorted({name.partition("_forward")[0] for name in names}))
content = bytearray(open("libtuned.so", "rb").read())
for line in subprocess.check_output(["objdump", "-dF", "libtuned.so"], text=True).splitlines():
    if line.endswith("):") and line.split()[1].rpartition("_")[0].removeprefix("<normkiln_") in names:
        content[int(line.split()[-1][:-2], 16)] = 0xC3
open("libidle.so", "wb").write(content)
normkiln.use_kernels("libidle.so")
x.normal_()
idle = [norm(x) for norm in model]
print(normkiln.use_kernels(None), [torch.equal(y, norm(x)) for y, norm in zip(idle, model)])
"""
    assert place.python(MODEL + script) == "['layer_norm', 'rms_norm_gemma']\n[] [False, False]\n"
