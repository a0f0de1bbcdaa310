// What ran for torch: always how often, and on request with which shapes.
#pragma once

#include <Python.h>

#include <compare>

#include "normkiln/normkiln.h"

namespace normkiln::python {

// In the order of their names in normkiln/torch/_usage.py.
enum class Form { kLayerNorm, kRmsNorm, kAddLayerNorm, kLayerNorm2d, kAddRmsNorm, kOpFile };
enum class Parameters { kF32, kSame, kNone };

struct Use {
  Form form;
  bool backward;
  normkiln_dtype dtype;
  int64_t rows, width;
  int64_t pixels;  // 0, unless the data is channels-first
  Parameters parameters;
  bool lacks_statistics = false;
  int64_t entry = 0;  // the number of an op file's

  auto operator<=>(const Use &) const = default;
};

// Counts a call, and notes its shape.
void note(const Use &use);

// _native.pyi has the signatures.
PyObject *stop_noting(PyObject *module, PyObject *unused);
PyObject *call_counts(PyObject *module, PyObject *unused);
PyObject *entry_calls(PyObject *module, PyObject *number);
PyObject *watch_shapes(PyObject *module, PyObject *change);

}  // namespace normkiln::python
