#include "python/native/torch/stock.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "python/native/torch/python_error.h"

namespace normkiln::python {
namespace {

thread_local normkiln_status declined = NORMKILN_OK;
thread_local PyObject *kept_error = nullptr;
thread_local std::string kept_message;

[[noreturn]] void throw_kept_error() {
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject *error = std::exchange(kept_error, nullptr);
  auto *type = reinterpret_cast<PyObject *>(Py_TYPE(error));
  const bool plain = type == PyExc_RuntimeError;
  if (!plain) PyErr_SetObject(type, error);
  Py_DECREF(error);
  PyGILState_Release(state);
  if (plain) throw std::runtime_error(kept_message);
  throw python_error(kept_message);
}

}  // namespace

[[gnu::noinline]] void run_stock(const char *name, Stack &stack, normkiln_status why) {
  declined = why;
  const bool ran = stack.hand_to((std::string("normkiln::stock_") + name).c_str());
  if (kept_error != nullptr) throw_kept_error();
  if (!ran) throw std::runtime_error(std::string("torch could not call ") + name);
}

PyObject *why_declined(PyObject * /*module*/, PyObject * /*unused*/) { return PyLong_FromLong(declined); }

PyObject *keep_error(PyObject * /*module*/, PyObject *arguments) {
  PyObject *error = nullptr;
  const char *message = nullptr;
  if (PyArg_ParseTuple(arguments, "Os", &error, &message) == 0) return nullptr;
  kept_message = message;
  kept_error = Py_NewRef(error);
  Py_RETURN_NONE;
}

}  // namespace normkiln::python
