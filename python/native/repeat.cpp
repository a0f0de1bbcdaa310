#include "python/native/repeat.h"

#include <memory>

namespace normkiln::python {
namespace {

using Reference = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

Reference own(PyObject *object) { return {object, Py_DecRef}; }
PyObject *item(PyObject *tuple, Py_ssize_t index) { return PyTuple_GetItem(tuple, index); }

// What a place holds now. What is missing reads as Ellipsis.
Reference read(PyObject *place, PyObject *attributes, PyObject *arguments) {
  PyObject *holder = item(place, 0), *key = item(place, 1), *value = nullptr;
  if (key == Py_None) return own(Py_NewRef(holder));
  if (PyLong_CheckExact(key)) {
    value = Py_XNewRef(item(arguments, PyLong_AsSsize_t(key)));
  } else if (PyTuple_CheckExact(key)) {
    value = PyObject_CallObject(holder, key);
  } else if (holder == Py_None || PyDict_Check(holder)) {
    value = Py_XNewRef(PyDict_GetItem(holder == Py_None ? attributes : holder, key));
  } else {
    value = PyObject_GetAttr(holder, key);
  }
  if (value == nullptr) PyErr_Clear();
  return own(value != nullptr ? value : Py_NewRef(Py_Ellipsis));
}

bool all_hold(PyObject *guards, PyObject *attributes) {
  for (Py_ssize_t i = PyTuple_Size(guards); i-- > 0;) {
    PyObject *guard = item(guards, i), *expected = item(guard, 2);
    const Reference now = read(guard, attributes, nullptr);
    if (now.get() == expected) continue;
    if (reinterpret_cast<PyObject *>(Py_TYPE(now.get())) == item(guard, 3) &&
        PyObject_RichCompareBool(now.get(), expected, Py_EQ) == 1)
      continue;
    PyErr_Clear();
    return false;
  }
  return true;
}

PyObject *call_on(PyObject *function, PyObject *places, PyObject *attributes, PyObject *arguments) {
  const Py_ssize_t count = PyTuple_Size(places);
  const Reference values = own(PyTuple_New(count));
  if (!values) return nullptr;
  for (Py_ssize_t i = 0; i < count; i++)
    PyTuple_SetItem(values.get(), i, read(item(places, i), attributes, arguments).release());
  return PyObject_CallObject(function, values.get());
}

}  // namespace

PyObject *holds(PyObject * /*module*/, PyObject *const *arguments, Py_ssize_t /*count*/) {
  return PyBool_FromLong(static_cast<int>(all_hold(arguments[0], arguments[1])));
}

PyObject *repeat(PyObject * /*module*/, PyObject *const *arguments, Py_ssize_t /*count*/) {
  PyObject *memo = arguments[0], *given = arguments[2];
  if (memo == Py_None || reinterpret_cast<PyObject *>(Py_TYPE(arguments[1])) != item(memo, 0) ||
      PyTuple_Size(given) != PyLong_AsSsize_t(item(memo, 1)))
    Py_RETURN_NONE;
  const Reference attributes = own(PyObject_GenericGetDict(arguments[1], nullptr));
  if (!attributes) return nullptr;
  if (!all_hold(item(memo, 2), attributes.get())) Py_RETURN_NONE;
  for (Py_ssize_t i = 3;; i += 2) {
    Reference result = own(call_on(item(memo, i), item(memo, i + 1), attributes.get(), given));
    if (!result || i + 2 == PyTuple_Size(memo)) return result.release();
    if (result.get() != Py_True) Py_RETURN_NONE;
  }
}

}  // namespace normkiln::python
