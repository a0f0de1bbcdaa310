// Our kernels for torch's operators, and for those of normkiln/torch/_operators.py.
#pragma once

#include <Python.h>

#include "python/native/torch/api.h"

namespace normkiln::python {

// Puts our kernel for an operator, such as "aten::native_layer_norm", over any other for that dispatch key, or takes
// it away again. A name that schemas.h lacks is that of an op file's pass. It throws on a failure.
void set_kernel(const char *name, const char *key, bool registered);

// What the kernels read and give, so that it can be compared with the schemas. _native.pyi has the signature.
PyObject *describe_operators(PyObject *module, PyObject *unused);

}  // namespace normkiln::python
