// What ran for torch: always how often, and on request with which shapes.
#pragma once

#include <Python.h>

#include <compare>

#include "normkiln/normkiln.h"

namespace normkiln::python {

// In the order of their names in normkiln/torch/_usage.py.
enum class Form { kLayerNorm, kRmsNorm, kAddLayerNorm, kLayerNorm2d };

struct Use {
  Form form;
  bool backward;
  normkiln_dtype dtype;
  int64_t rows, width;
  int64_t pixels;  // 0, unless the data is channels-first

  auto operator<=>(const Use &) const = default;
};

void note(const Use &use);

// _native.pyi has the signatures.
PyObject *call_counts(PyObject *module, PyObject *unused);
PyObject *watch_shapes(PyObject *module, PyObject *change);

}  // namespace normkiln::python
