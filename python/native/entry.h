// A pass of an op as the bindings see it: its signature, how to run it, and the struct that it takes.
#pragma once

#include <cstring>

#include "python/native/tuned.h"

namespace normkiln::python {

using internal::DtypeRule, internal::KernelTable, internal::Kind, internal::Operand, internal::Pass,
    internal::Signature, internal::TensorSet;

struct Entry {
  normkiln_status run(const void *args, const normkiln_context *context) const {
    return normkiln_run(args, context, table_in_use(table), signature.pass);
  }

  normkiln_status workspace_size(const void *args, const normkiln_context *context, size_t *size) const {
    return normkiln_measure(args, context, size, table_in_use(table), signature.pass);
  }

  const Signature &signature;
  const KernelTable *table = nullptr;  // of an op file
};

// An entry's struct. Its tensors are absent until they are set, and go by their indices in the signature.
class Args {
 public:
  explicit Args(const Entry &entry) : signature_(entry.signature) {
    static_assert(offsetof(normkiln_forward_args, op) == offsetof(normkiln_backward_args, op));
    std::memset(bytes_.data(), 0, signature_.layout.size);
    write(0, size_t{signature_.layout.size});
    if (entry.table == nullptr) write(offsetof(normkiln_forward_args, op), signature_.op);
  }

  const void *data() const { return bytes_.data(); }
  normkiln_input tensor(int index) const { return internal::read_field(data(), signature_.tensors[index].offset); }
  // Member by member: a wider load of what was just written in pieces would wait for them all.
  void set_tensor(int index, const normkiln_input &tensor) {
    const size_t offset = signature_.tensors[index].offset;
    write(offset + offsetof(normkiln_input, data), tensor.data);
    write(offset + offsetof(normkiln_input, dtype), tensor.dtype);
    write(offset + offsetof(normkiln_input, rank), tensor.rank);
    write(offset + offsetof(normkiln_input, shape), tensor.shape);
    write(offset + offsetof(normkiln_input, strides), tensor.strides);
  }
  void set_scalar(int index, double value) { write(signature_.scalars[index].offset, value); }
  void set_normalized_rank(int32_t rank) { write(signature_.layout.normalized_rank, rank); }

 private:
  static constexpr size_t kMostBytes = (3 * sizeof(size_t)) + (internal::kMostTensors * sizeof(normkiln_input)) +
                                       (internal::kMostScalars * sizeof(double));

  template <typename Field>
  void write(size_t offset, Field field) {
    std::memcpy(&bytes_[offset], static_cast<const void *>(&field), sizeof(Field));
  }

  const Signature &signature_;
  alignas(normkiln_input) std::array<std::byte, kMostBytes> bytes_;
};

// A process knows these first, so their places here are their numbers.
inline constexpr std::array kNormEntries = {Entry{internal::norms::kLayerForward},
                                            Entry{internal::norms::kLayerBackward}, Entry{internal::norms::kRmsForward},
                                            Entry{internal::norms::kRmsBackward}};

}  // namespace normkiln::python
