// The few functions of PyTorch's stable C interface that we call. They are looked up in the torch that Python has
// loaded, so one binary is built without torch and serves every release from 2.10 on.
#pragma once

#include <Python.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "normkiln/normkiln.h"

struct AtenTensorOpaque;
struct StableListOpaque;
struct TorchLibraryOpaque;

namespace normkiln::python {

// One argument or result of an operator: a number's bits, a handle, or for an optional a pointer to another Value.
using Value = uint64_t;
using BoxedKernel = void (*)(Value *stack, uint64_t arguments, uint64_t results);
using TensorHandle = AtenTensorOpaque *;
using ListHandle = StableListOpaque *;
using LibraryHandle = TorchLibraryOpaque *;

// The release whose layout of values we expect. Later ones keep to it when told.
constexpr uint64_t kTorchVersion = 0x020a000000000000;

// Each function returns 0, or 1 for a failure.
struct TorchApi {
  int32_t (*is_defined)(TensorHandle, bool *);
  int32_t (*get_dim)(TensorHandle, int64_t *);
  int32_t (*get_sizes)(TensorHandle, int64_t **);
  int32_t (*get_strides)(TensorHandle, int64_t **);
  int32_t (*get_dtype)(TensorHandle, int32_t *);
  int32_t (*get_device_type)(TensorHandle, int32_t *);
  int32_t (*get_device_index)(TensorHandle, int32_t *);
  int32_t (*get_const_data_ptr)(TensorHandle, const void **);
  int32_t (*empty_strided)(int64_t rank, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                           int32_t device_type, int32_t device_index, TensorHandle *);
  int32_t (*new_uninitialized_tensor)(TensorHandle *);
  int32_t (*new_tensor_handle)(TensorHandle, TensorHandle *);
  int32_t (*delete_tensor_object)(TensorHandle);
  int32_t (*list_size)(ListHandle, size_t *);
  int32_t (*list_get_item)(ListHandle, size_t, Value *);
  int32_t (*delete_list)(ListHandle);
  int32_t (*delete_stable_ivalue)(Value *);
  bool (*grad_mode_is_enabled)();  // this one cannot fail
  int32_t (*get_num_threads)(uint32_t *);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);
  int32_t (*get_current_cuda_stream)(int32_t device_index, void **);  // null in a torch without CUDA
  int32_t (*call_dispatcher)(const char *name, const char *overload, Value *stack, uint64_t version);
  int32_t (*library_init_impl)(const char *space, const char *key, const char *file, uint32_t line, LibraryHandle *);
  int32_t (*library_impl)(LibraryHandle, const char *name, BoxedKernel, uint64_t version);
  int32_t (*delete_library_object)(LibraryHandle);
  int32_t (*tensor_from_pyobject)(void *, TensorHandle *);  // both null before 2.14
  int32_t (*tensor_to_pyobject)(TensorHandle, void *type, void **);
  PyObject *(*private_wrap)(TensorHandle);  // THPVariable_Wrap, which gives its result

  std::array<int32_t, NORMKILN_E8M0> dtypes;  // by normkiln_dtype, less one
  int32_t cpu, cuda;
};

extern TorchApi torch;

// Frees the handles of one call's arguments.
template <typename Handle>
class Owned {
 public:
  explicit Owned(int32_t (*free)(Handle)) : free_(free) {}
  Owned(const Owned &) = delete;
  Owned &operator=(const Owned &) = delete;
  ~Owned() { std::for_each_n(handles_.begin(), count_, free_); }

  Handle add(Handle handle) { return handle != nullptr ? handles_[count_++] = handle : nullptr; }
  void forget() { count_ = 0; }

 private:
  int32_t (*free_)(Handle);
  std::array<Handle, 32> handles_;
  int count_ = 0;
};

// Fills `torch` from a loaded shared object that depends on torch's libraries. _native.pyi has the signature.
PyObject *load_torch(PyObject *module, PyObject *file);

}  // namespace normkiln::python
