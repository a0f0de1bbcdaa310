// normkiln._native. It keeps to Python's limited API, so one wheel serves every release from 3.11 on.
#include <Python.h>

#include <array>
#include <exception>

#include "python/native/arrays.h"
#include "python/native/dlpack.h"
#include "python/native/registry.h"
#include "python/native/repeat.h"
#include "python/native/shipped.h"
#include "python/native/torch/operators.h"
#include "python/native/torch/run.h"
#include "python/native/torch/stock.h"
#include "python/native/torch/usage.h"

namespace normkiln::python {

extern const char *const kSources;  // python/sources.cmake writes it

namespace {

template <auto kFunction, typename... Arguments>
PyObject *guarded(PyObject *module, Arguments... arguments) {
  try {
    return kFunction(module, arguments...);
  } catch (const std::exception &error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

template <PyCFunction kFunction>
PyMethodDef function(const char *name, int flags) noexcept {
  return {name, guarded<kFunction, PyObject *>, flags, nullptr};
}

template <PyObject *(*kFunction)(PyObject *, PyObject *const *, Py_ssize_t)>
PyMethodDef function(const char *name) noexcept {
  const auto untyped = reinterpret_cast<void (*)()>(guarded<kFunction, PyObject *const *, Py_ssize_t>);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

std::array functions = {function<norm_entries>("norm_entries", METH_NOARGS),
                        function<open_library>("open_library", METH_O),
                        function<load_ops>("load_ops", METH_O),
                        function<use_kernels>("use_kernels", METH_O),
                        function<cpu_target>("cpu_target", METH_NOARGS),
                        function<run_on_arrays>("run", METH_VARARGS),
                        function<is_dlpack_host>("is_dlpack_host", METH_O),
                        function<read_dlpack>("read_dlpack", METH_O),
                        function<load_torch>("load_torch", METH_O),
                        function<run_on_tensors>("run_on_tensors"),
                        function<holds>("holds"),
                        function<repeat>("repeat"),
                        function<set_kernel>("set_kernel", METH_VARARGS),
                        function<why_declined>("why_declined", METH_NOARGS),
                        function<keep_error>("keep_error", METH_VARARGS),
                        function<stop_noting>("stop_noting", METH_NOARGS),
                        function<entry_calls>("entry_calls", METH_O),
                        function<watch_shapes>("watch_shapes", METH_O),
                        PyMethodDef{}};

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
  PyObject *refused = normkiln::python::refused_error =
      PyErr_NewException("normkiln.Refused", PyExc_RuntimeError, nullptr);
  if (PyModule_AddStringConstant(module, "sources", normkiln::python::kSources) != 0 ||
      PyModule_AddObjectRef(module, "version", version) != 0 || PyModule_AddObjectRef(module, "Refused", refused) != 0)
    Py_CLEAR(module);
  Py_XDECREF(version);
  return module;
}
