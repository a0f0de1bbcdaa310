// What ran for torch: always how often, and on request with which shapes.
#pragma once

#include "python/native/torch/call.h"

namespace normkiln::python {

// Counts a call that has run, and notes its shape.
void note(KnownEntry &op, const Call &call, TensorSet written);

// _native.pyi has the signatures.
PyObject *stop_noting(PyObject *module, PyObject *unused);
PyObject *entry_calls(PyObject *module, PyObject *number);
PyObject *watch_shapes(PyObject *module, PyObject *change);

}  // namespace normkiln::python
