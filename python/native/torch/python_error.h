// Torch turns any exception of an extension into a RuntimeError, except one of this name, which says that Python's
// error is already set. Only it keeps the type of a NotImplementedError or an OutOfMemoryError. Torch finds it by its
// name, and autograd parks the error in it, so it has the members of the one in torch/csrc/Exceptions.h.
#pragma once

#include <Python.h>

#include <exception>
#include <string>
#include <utility>

struct python_error : std::exception {  // NOLINT(readability-identifier-naming)
  explicit python_error(std::string text) : message(std::move(text)) {}
  python_error(const python_error &other) : message(other.message) {}
  python_error &operator=(const python_error &) = delete;
  ~python_error() override {
    if (type == nullptr) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    for (PyObject *object : {type, value, traceback}) Py_XDECREF(object);
    PyGILState_Release(state);
  }
  const char *what() const noexcept override { return message.c_str(); }

  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  std::string message;
};
