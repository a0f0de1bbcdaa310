// Calls from Python that go round torch's dispatcher, which takes longer than a row does.
#pragma once

#include <Python.h>

namespace normkiln::python {

// _native.pyi has the signature.
PyObject *run_on_tensors(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
