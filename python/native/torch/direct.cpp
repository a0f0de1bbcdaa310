#include "python/native/torch/direct.h"

#include <memory>
#include <stdexcept>

#include "python/native/registry.h"
#include "python/native/torch/call.h"

namespace normkiln::python {
namespace {

constexpr int kLeadingArguments = 4;
constexpr int64_t kLeastElementsToReleaseGil = 1 << 14;

// Keeps Python's tensors alive for as long as a call runs.
class Borrowed {
 public:
  Borrowed() = default;
  Borrowed(const Borrowed &) = delete;
  Borrowed &operator=(const Borrowed &) = delete;
  ~Borrowed() { std::for_each_n(handles_.begin(), count_, torch.delete_tensor_object); }

  // A handle points at an at::Tensor, which is only the pointer that Python calls _cdata.
  View view_of(PyObject *tensor) {
    static PyObject *const kName = PyUnicode_InternFromString("_cdata");
    PyObject *number = PyObject_GetAttr(tensor, kName);
    if (number == nullptr) throw std::invalid_argument("normkiln: expected a tensor");
    void *own = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    torch.new_tensor_handle(reinterpret_cast<TensorHandle>(&own), &handles_[count_]);
    return View(handles_[count_++]);
  }

 private:
  std::array<TensorHandle, internal::kMostTensors> handles_;
  int count_ = 0;
};

}  // namespace

PyObject *run_on_tensors(PyObject * /*module*/, PyObject *arguments) {
  const auto integer = [&](int i) { return PyLong_AsLong(PyTuple_GetItem(arguments, i)); };
  const int64_t number = integer(0), rank = integer(3);
  const KnownEntry &op = known_entry(number);
  const auto *places = reinterpret_cast<const uint8_t *>(PyBytes_AsString(PyTuple_GetItem(arguments, 2)));

  Borrowed borrowed;
  Call call(op.entry);
  bool has_row_output = false;
  for (Py_ssize_t i = kLeadingArguments, count = PyTuple_Size(arguments); i < count; i++) {
    PyObject *value = PyTuple_GetItem(arguments, i);
    const size_t place = places[i - kLeadingArguments], inputs = op.inputs.size();
    if (value == Py_None || place >= inputs + op.outputs.size()) continue;
    const auto &[operand, index] = place < inputs ? op.inputs[place] : op.outputs[place - inputs];
    if (operand->kind == Kind::kScalar) {
      call.set_scalar(index, PyFloat_AsDouble(value));
      if (PyErr_Occurred() != nullptr) return nullptr;
    } else if (operand->is_output()) {
      call.place_output(index, borrowed.view_of(value));
      has_row_output |= operand->kind == Kind::kRow;
    } else {
      call.set_tensor(index, borrowed.view_of(value));
    }
  }
  const normkiln_input x = call.first();
  if (rank > 0 && rank <= x.rank) call.normalized_shape = sizes_of(x).last(rank);

  const char *why = nullptr;
  {
    const bool is_long = product(sizes_of(x)) >= kLeastElementsToReleaseGil;
    const std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released(
        is_long ? PyEval_SaveThread() : nullptr, PyEval_RestoreThread);
    why = call.run({});
  }
  if (why != nullptr) return PyUnicode_FromString(why);

  const auto form = static_cast<Form>(integer(1));
  const bool backward = op.entry.signature.pass == Pass::kBackward;
  const int64_t pixels = x.strides != nullptr && form != Form::kOpFile ? x.strides[x.rank - 1] : 0;
  note({form, backward, x.dtype, call.rows(), call.width(), pixels > 1 && call.rows() % pixels == 0 ? pixels : 0,
        call.parameters(), !backward && !has_row_output && form != Form::kOpFile, form == Form::kOpFile ? number : 0});
  Py_RETURN_NONE;
}

}  // namespace normkiln::python
