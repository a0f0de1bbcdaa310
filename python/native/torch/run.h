// The one way from Python to a kernel on torch's tensors. It goes round torch's dispatcher, which takes longer than a
// row does.
#pragma once

#include <Python.h>

namespace normkiln::python {

extern PyObject *refused_error;

// _native.pyi has the signature.
PyObject *run_on_tensors(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

}  // namespace normkiln::python
