// Runs any entry on NumPy arrays. _native.pyi has the signatures.
#pragma once

#include <Python.h>

namespace normkiln::python {

PyObject *describe_entries(PyObject *module, PyObject *unused);
PyObject *run_on_arrays(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
