#include "python/native/arrays.h"

#include <array>

#include "python/native/registry.h"
#include "python/native/threads.h"
#include "runtime/call/error.h"

namespace normkiln::python {
namespace {

// Borrows arrays' memory. The caller has checked that strides are whole elements, and that outputs are writable.
class Buffers {
 public:
  Buffers() {}  // NOLINT(modernize-use-equals-default): most of the room stays unused
  Buffers(const Buffers &) = delete;
  Buffers &operator=(const Buffers &) = delete;
  ~Buffers() {
    for (const int i : borrowed_) PyBuffer_Release(&views_[i]);
  }

  // Takes None, or (array, dtype), since NumPy's buffers cannot name bf16.
  bool borrow(int index, PyObject *operand, Args &args) {
    if (operand == Py_None) return true;
    PyObject *code = PyTuple_GetItem(operand, 1);
    if (code == nullptr) return false;
    PyObject *array = PyTuple_GetItem(operand, 0);
    const auto dtype = static_cast<normkiln_dtype>(PyLong_AsLong(code));
    Py_buffer &view = views_[index];
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES) != 0) return false;
    borrowed_.add(index);
    for (int d = 0; d < view.ndim; d++) strides_[index][d] = view.strides[d] / view.itemsize;
    args.set_tensor(index, {view.buf, dtype, view.ndim, view.shape, view.ndim > 0 ? strides_[index].data() : nullptr});
    return true;
  }

 private:
  TensorSet borrowed_;
  std::array<Py_buffer, internal::kMostTensors> views_;
  std::array<std::array<int64_t, PyBUF_MAX_NDIM>, internal::kMostTensors> strides_;
};

normkiln_status run_on_threads(const Entry &entry, const Args &args, int64_t threads) {
  CallThreads pool;
  const normkiln_context context = pool.context(threads);
  return entry.run(args.data(), &context);
}

}  // namespace

PyObject *run_on_arrays(PyObject * /*module*/, PyObject *arguments) {
  PyObject *operands = nullptr;
  int rank = 0;
  Py_ssize_t number = 0, threads = 0, next = 0;
  if (PyArg_ParseTuple(arguments, "nOin", &number, &operands, &rank, &threads) == 0) return nullptr;
  const KnownEntry &op = known_entry(number);

  Args args(op.entry);
  Buffers buffers;
  args.set_normalized_rank(rank);
  for (const auto &[operand, index] : op.fields) {
    PyObject *given = PyList_GetItem(operands, next++);
    if (given == nullptr) return nullptr;
    if (operand->kind == Kind::kScalar) {
      args.set_scalar(index, PyFloat_AsDouble(given));
      if (PyErr_Occurred() != nullptr) return nullptr;
    } else if (!buffers.borrow(index, given, args)) {
      return nullptr;
    }
  }

  PyThreadState *state = PyEval_SaveThread();
  const normkiln_status status = run_on_threads(op.entry, args, threads);
  PyEval_RestoreThread(state);
  return status == NORMKILN_OK ? Py_NewRef(Py_None) : Py_BuildValue("is", status, internal::own_error());
}

}  // namespace normkiln::python
