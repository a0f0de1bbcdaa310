#include "python/native/torch/run.h"

#include <memory>

#include "python/native/torch/call.h"
#include "python/native/torch/objects.h"

namespace normkiln::python {
namespace {

constexpr int64_t kLeastElementsToReleaseGil = 1 << 14;

std::span<const uint8_t> bytes_of(PyObject *bytes) {
  return {reinterpret_cast<const uint8_t *>(PyBytes_AsString(bytes)), static_cast<size_t>(PyBytes_Size(bytes))};
}

}  // namespace

PyObject *refused_error = nullptr;

PyObject *run_on_tensors(PyObject * /*module*/, PyObject *const *arguments, Py_ssize_t count) {
  const auto launch = [&](int i) { return PyTuple_GetItem(arguments[0], i); };
  KnownEntry &op = known_entry(PyLong_AsLong(launch(0)));
  const int64_t rank = PyLong_AsLong(launch(1));
  const std::span places = bytes_of(launch(2)), results = bytes_of(launch(3));

  Owned<TensorHandle> borrowed(torch.delete_tensor_object);
  Call call(op);
  TensorSet given, wanted;
  for (Py_ssize_t i = 1; i < count; i++) {
    if (arguments[i] == Py_None) continue;
    const auto &[operand, index] = op.fields[places[i - 1]];
    if (operand->kind == Kind::kScalar) {
      call.set_scalar(index, PyFloat_AsDouble(arguments[i]));
    } else {
      call.set_tensor(index, View(borrowed.add(from_python(arguments[i]))));
      given.add(index);
    }
    if (operand->kind == Kind::kScalar && PyErr_Occurred() != nullptr) return nullptr;
  }
  for (const int place : results) wanted.add(op.fields[place].index);
  const Shape sizes = sizes_of(call.first());
  if (rank > 0 && rank <= std::ssize(sizes)) call.normalized_shape = sizes.last(rank);
  call.order = bytes_of(launch(4));

  Refusal refusal;
  {
    const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(
        product(sizes) >= kLeastElementsToReleaseGil ? PyEval_SaveThread() : nullptr, PyEval_RestoreThread);
    refusal = call.run(wanted, (given & op.entry.signature.written) - wanted);
  }
  if (refusal) {
    PyObject *error = PyObject_CallFunction(refused_error, "is", refusal.status, refusal.why);
    PyErr_SetObject(refused_error, error);
    Py_XDECREF(error);
    return nullptr;
  }
  const auto result = [&](size_t i) { return to_python(call.output(op.fields[results[i]].index)); };
  if (results.size() == 1) return result(0);
  PyObject *all = PyTuple_New(std::ssize(results));
  for (Py_ssize_t i = 0; all != nullptr && i < std::ssize(results); i++) PyTuple_SetItem(all, i, result(i));
  return all;
}

}  // namespace normkiln::python
