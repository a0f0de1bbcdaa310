// Hands a call to torch's own kernel, through an operator of normkiln/torch/_switch/stock.py.
#pragma once

#include <Python.h>

#include "python/native/torch/stack.h"

namespace normkiln::python {

// Throws what the kernel raised.
void run_stock(const char *name, Stack &stack, normkiln_status why);

// For that operator. _native.pyi has the signatures.
PyObject *why_declined(PyObject *module, PyObject *unused);
PyObject *keep_error(PyObject *module, PyObject *arguments);

}  // namespace normkiln::python
