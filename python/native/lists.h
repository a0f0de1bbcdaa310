// Makes Python's lists.
#pragma once

#include <Python.h>

namespace normkiln::python {

// `convert` gives a new reference for each item. If it gives null, with Python's error set, so does this.
PyObject *list_of(const auto &items, const auto &convert) {
  PyObject *list = PyList_New(0);
  for (const auto &item : items) {
    if (list == nullptr) break;
    PyObject *object = convert(item);
    if (object == nullptr || PyList_Append(list, object) != 0) Py_CLEAR(list);
    Py_XDECREF(object);
  }
  return list;
}

}  // namespace normkiln::python
