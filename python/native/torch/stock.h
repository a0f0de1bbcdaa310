// Hands a call to torch's own kernel, through an operator of normkiln/torch/_stock.py.
#pragma once

#include <Python.h>

#include "python/native/torch/stack.h"

namespace normkiln::python {

// Throws what the kernel raised.
void run_stock(const char *name, Stack &stack);

// Torch's C interface swallows exceptions, so that operator leaves its own here. _native.pyi has the signature.
PyObject *keep_error(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
