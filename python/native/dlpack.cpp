#include "python/native/dlpack.h"

#include <span>

#include "python/native/lists.h"
#include "python/third_party/dlpack/dlpack.h"
#include "runtime/abi/signature.h"

namespace normkiln::python {
namespace {

normkiln_dtype dtype_of(DLDataType type) {
  for (const normkiln_dtype dtype : internal::kDtypes) {
    const DLDataTypeCode code = dtype == NORMKILN_BF16 ? kDLBfloat : kDLFloat;
    if (type.code == code && type.bits == 8 * internal::size_of(dtype) && type.lanes == 1) return dtype;
  }
  if (type.bits != 8 || type.lanes != 1) return {};
  if (type.code == kDLBool) return NORMKILN_BOOL;
  if (type.code == kDLFloat8_e8m0fnu) return NORMKILN_E8M0;
  return type.code == kDLInt ? NORMKILN_I8 : type.code == kDLFloat8_e4m3fn ? NORMKILN_F8E4M3 : normkiln_dtype{};
}

PyObject *describe_tensor(const DLTensor &tensor, uint64_t flags) {
  const auto numbers = [&](const int64_t *first) { return list_of(std::span(first, tensor.ndim), PyLong_FromLong); };
  const uintptr_t address = tensor.data == nullptr ? 0 : reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  // What is written to a copy would never reach the exporter.
  const bool read_only = (flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0;
  return Py_BuildValue("kiNNN", address, dtype_of(tensor.dtype), numbers(tensor.shape),
                       tensor.strides != nullptr ? numbers(tensor.strides) : Py_NewRef(Py_None),
                       PyBool_FromLong(read_only));
}

template <typename Managed>
const Managed *contents(PyObject *capsule, const char *name) {
  return PyCapsule_IsValid(capsule, name) != 0 ? static_cast<Managed *>(PyCapsule_GetPointer(capsule, name)) : nullptr;
}

}  // namespace

PyObject *is_dlpack_host(PyObject * /*module*/, PyObject *device_type) {
  const long type = PyLong_AsLong(device_type);
  return PyErr_Occurred() != nullptr ? nullptr : PyBool_FromLong(type == kDLCPU || type == kDLCUDAHost);
}

PyObject *read_dlpack(PyObject * /*module*/, PyObject *capsule) {
  // Before 1.0, a capsule cannot say that its array is immutable.
  if (const auto *old = contents<DLManagedTensor>(capsule, "dltensor"))
    return describe_tensor(old->dl_tensor, DLPACK_FLAG_BITMASK_READ_ONLY);
  const auto *versioned = contents<DLManagedTensorVersioned>(capsule, "dltensor_versioned");
  if (versioned == nullptr || versioned->version.major != DLPACK_MAJOR_VERSION) Py_RETURN_NONE;
  return describe_tensor(versioned->dl_tensor, versioned->flags);
}

}  // namespace normkiln::python
