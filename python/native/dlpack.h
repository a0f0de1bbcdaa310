// Reads what a DLPack exporter gives. _native.pyi has the signatures.
#pragma once

#include <Python.h>

namespace normkiln::python {

PyObject *is_dlpack_host(PyObject *module, PyObject *device_type);
PyObject *read_dlpack(PyObject *module, PyObject *capsule);

}  // namespace normkiln::python
