// normkiln._native. It keeps to Python's limited API, so one wheel serves every release from 3.11 on.
#include <Python.h>

#include <array>
#include <exception>

#include "python/native/arrays.h"
#include "python/native/dlpack.h"
#include "python/native/registry.h"
#include "python/native/shipped.h"
#include "python/native/torch/direct.h"
#include "python/native/torch/operators.h"
#include "python/native/torch/stock.h"
#include "python/native/torch/usage.h"

namespace normkiln::python {
namespace {

template <PyCFunction kFunction>
PyObject *guarded(PyObject *module, PyObject *arguments) {
  try {
    return kFunction(module, arguments);
  } catch (const std::exception &error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

PyObject *load_torch_from(PyObject * /*module*/, PyObject *path) {
  const char *bytes = PyBytes_AsString(path);
  if (bytes == nullptr) return nullptr;
  load_torch(bytes);
  Py_RETURN_NONE;
}

PyObject *set_torch_kernel(PyObject * /*module*/, PyObject *arguments) {
  const char *name = nullptr, *key = nullptr;
  int registered = 0;
  if (PyArg_ParseTuple(arguments, "ssp", &name, &key, &registered) == 0) return nullptr;
  set_kernel(name, key, registered != 0);
  Py_RETURN_NONE;
}

std::array<PyMethodDef, 18> functions = {{{"norm_entries", guarded<norm_entries>, METH_NOARGS, nullptr},
                                          {"shipped_ops", guarded<shipped_ops>, METH_NOARGS, nullptr},
                                          {"open_library", guarded<open_library>, METH_O, nullptr},
                                          {"load_ops", guarded<load_ops>, METH_O, nullptr},
                                          {"use_kernels", guarded<use_kernels>, METH_O, nullptr},
                                          {"run", guarded<run_on_arrays>, METH_VARARGS, nullptr},
                                          {"run_on_tensors", guarded<run_on_tensors>, METH_VARARGS, nullptr},
                                          {"stop_noting", stop_noting, METH_NOARGS, nullptr},
                                          {"is_dlpack_host", is_dlpack_host, METH_O, nullptr},
                                          {"read_dlpack", read_dlpack, METH_O, nullptr},
                                          {"torch_operators", describe_operators, METH_NOARGS, nullptr},
                                          {"load_torch", guarded<load_torch_from>, METH_O, nullptr},
                                          {"set_kernel", guarded<set_torch_kernel>, METH_VARARGS, nullptr},
                                          {"keep_error", guarded<keep_error>, METH_VARARGS, nullptr},
                                          {"call_counts", call_counts, METH_NOARGS, nullptr},
                                          {"entry_calls", guarded<entry_calls>, METH_O, nullptr},
                                          {"watch_shapes", guarded<watch_shapes>, METH_O, nullptr},
                                          {}}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "normkiln._native", nullptr, -1, functions.data(), {}, {}, {}, {}};

}  // namespace
}  // namespace normkiln::python

// NOLINTNEXTLINE(readability-identifier-naming, clang-diagnostic-reserved-*, misc-use-internal-linkage)
PyMODINIT_FUNC PyInit__native() {
  try {
    normkiln::python::load_shipped();
  } catch (const std::exception &error) {
    return PyErr_Format(PyExc_ImportError, "%s", error.what());
  }
  PyObject *module = PyModule_Create(&normkiln::python::definition);
  if (module == nullptr) return nullptr;
  PyObject *version =
      PyUnicode_FromFormat("%d.%d.%d", NORMKILN_VERSION_MAJOR, NORMKILN_VERSION_MINOR, NORMKILN_VERSION_PATCH);
  if (PyModule_AddObjectRef(module, "version", version) != 0) Py_CLEAR(module);
  Py_XDECREF(version);
  return module;
}
