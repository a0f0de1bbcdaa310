// Checks that a module and its call are as they were, and calls again what ran then.
#pragma once

#include <Python.h>

namespace normkiln::python {

// _native.pyi has the signatures.
PyObject *holds(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
PyObject *repeat(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

}  // namespace normkiln::python
