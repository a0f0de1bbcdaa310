// Our kernels for torch's own operators.
#pragma once

#include <Python.h>

namespace normkiln::python {

// _native.pyi has the signature.
PyObject *set_kernel(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
