// Runs any entry on NumPy arrays. _native.pyi has the signature.
#pragma once

#include <Python.h>

namespace normkiln::python {

PyObject *run_on_arrays(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
