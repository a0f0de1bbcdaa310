// Between Python's tensors and handles. Before 2.14, only private parts of torch do that. Both need the GIL.
#pragma once

#include <stdexcept>

#include "python/native/torch/api.h"

namespace normkiln::python {

// A new handle.
inline TensorHandle from_python(PyObject *tensor) {
  TensorHandle handle = nullptr;
  if (torch.tensor_from_pyobject != nullptr) {
    torch.tensor_from_pyobject(tensor, &handle);
  } else if (PyObject *number = PyObject_GetAttrString(tensor, "_cdata")) {
    void *own = PyLong_AsVoidPtr(number);  // a handle points at an at::Tensor, which is only this pointer
    Py_DECREF(number);
    torch.new_tensor_handle(reinterpret_cast<TensorHandle>(&own), &handle);
  }
  if (handle == nullptr) throw std::invalid_argument("normkiln: expected a tensor");
  return handle;
}

inline PyObject *to_python(TensorHandle handle) {
  if (torch.tensor_to_pyobject == nullptr) return torch.private_wrap(handle);
  void *tensor = nullptr;
  if (torch.tensor_to_pyobject(handle, nullptr, &tensor) != 0) throw std::bad_alloc();
  return static_cast<PyObject *>(tensor);
}

}  // namespace normkiln::python
