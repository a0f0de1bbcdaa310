// The entries that this process knows, by number: the norms', the shipped ops', and those of the libraries it loaded.
#pragma once

#include <Python.h>

#include <atomic>
#include <vector>

#include "python/native/entry.h"

namespace normkiln::python {

// A member of an entry's struct.
struct Field {
  const Operand *operand;
  int index;  // among the signature's tensors or scalars
};

// It lasts as long as the process.
struct KnownEntry {
  Entry entry;
  int64_t number;
  std::vector<Field> fields;  // the inputs and then the outputs, each in the order of the struct
  std::atomic<int64_t> torch_calls = 0;
};

// It needs no GIL, and throws for a number that no entry has.
KnownEntry &known_entry(int64_t number);

// _native.pyi has the signatures.
PyObject *norm_entries(PyObject *module, PyObject *unused);
PyObject *open_library(PyObject *module, PyObject *content);
PyObject *load_ops(PyObject *module, PyObject *library);
PyObject *cpu_target(PyObject *module, PyObject *unused);
PyObject *use_kernels(PyObject *module, PyObject *library);

}  // namespace normkiln::python
