#include "python/native/arrays.h"

#include <array>

#include "python/native/entry.h"
#include "python/native/lists.h"
#include "python/native/threads.h"

namespace normkiln::python {
namespace {

constexpr const char *kEntryCapsule = "normkiln.Entry";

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

PyObject *describe_operand(const Operand &operand) {
  const char *kind = std::array{"element", "column", "row", "scalar"}[static_cast<int>(operand.kind)];
  const char *dtype = std::array{"op", "arithmetic", "either"}[static_cast<int>(operand.dtype)];
  return Py_BuildValue("sssNN", operand.name, kind, dtype, PyBool_FromLong(operand.is_output()),
                       PyBool_FromLong(operand.optional));
}

PyObject *describe_entry(const Entry *entry) {
  const Signature &signature = entry->signature;
  return Py_BuildValue("(ss)(NNN)", signature.name, name_of(signature.pass),
                       PyCapsule_New(const_cast<Entry *>(entry), kEntryCapsule, nullptr),
                       list_of(signature.tensors, describe_operand), list_of(signature.scalars, describe_operand));
}

normkiln_status run_on_threads(const Entry &entry, const Args &args, int64_t threads) {
  CallThreads pool;
  const normkiln_context context = pool.context(threads);
  return entry.run(args.data(), &context);
}

}  // namespace

PyObject *describe_entries(PyObject * /*module*/, PyObject * /*unused*/) { return list_of(kEntries, describe_entry); }

PyObject *run_on_arrays(PyObject * /*module*/, PyObject *arguments) {
  PyObject *capsule = nullptr, *tensors = nullptr, *scalars = nullptr;
  int rank = 0;
  Py_ssize_t threads = 0;
  if (PyArg_ParseTuple(arguments, "OOOin", &capsule, &tensors, &scalars, &rank, &threads) == 0) return nullptr;
  const auto *entry = static_cast<const Entry *>(PyCapsule_GetPointer(capsule, kEntryCapsule));
  if (entry == nullptr) return nullptr;

  Args args(*entry);
  Buffers buffers;
  args.set_normalized_rank(rank);
  for (const int i : entry->signature.all()) {
    PyObject *operand = PyList_GetItem(tensors, i);
    if (operand == nullptr || !buffers.borrow(i, operand, args)) return nullptr;
  }
  for (int i = 0; i < std::ssize(entry->signature.scalars); i++) {
    if (PyObject *number = PyTuple_GetItem(scalars, i)) args.set_scalar(i, PyFloat_AsDouble(number));
    if (PyErr_Occurred() != nullptr) return nullptr;
  }

  PyThreadState *state = PyEval_SaveThread();
  const normkiln_status status = run_on_threads(*entry, args, threads);
  PyEval_RestoreThread(state);
  return status == NORMKILN_OK ? Py_NewRef(Py_None) : Py_BuildValue("is", status, normkiln_last_error());
}

}  // namespace normkiln::python
