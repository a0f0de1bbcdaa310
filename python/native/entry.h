// A pass of an op as the bindings see it: its signature, its C functions, and the struct that they take.
#pragma once

#include <cstring>

#include "runtime/abi/norms.h"

namespace normkiln::python {

using internal::DtypeRule, internal::Kind, internal::Operand, internal::Pass, internal::Signature, internal::TensorSet;

struct Entry {
  const Signature &signature;
  normkiln_status (*run)(const void *args, const normkiln_context *context);
  normkiln_status (*workspace_size)(const void *args, const normkiln_context *context, size_t *size);
  const void *blank_args;  // with its struct_size, and with no operand
};

// An entry's struct. Its tensors are absent until they are set, and go by their indices in the signature.
class Args {
 public:
  explicit Args(const Entry &entry) : signature_(entry.signature) {
    std::memcpy(bytes_.data(), entry.blank_args, internal::read_field<size_t>(entry.blank_args, 0));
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
  void set_normalized_rank(int32_t rank) { write(signature_.rank_offset, rank); }

 private:
  static constexpr size_t kMostBytes = (2 * sizeof(size_t)) + (internal::kMostTensors * sizeof(normkiln_input)) +
                                       (internal::kMostScalars * sizeof(double));

  template <typename Field>
  void write(size_t offset, Field field) {
    std::memcpy(&bytes_[offset], static_cast<const void *>(&field), sizeof(Field));
  }

  const Signature &signature_;
  alignas(normkiln_input) std::array<std::byte, kMostBytes> bytes_;
};

template <typename Struct, normkiln_op kOp>
inline constexpr Struct kBlankArgs = [] {
  Struct args{};
  args.struct_size = sizeof(args);
  args.op = kOp;
  return args;
}();

template <normkiln_op kOp, Pass kPass, typename Struct, auto kRun, auto kWorkspaceSize>
inline constexpr Entry kEntry = {
    internal::norm_signature(kOp, kPass),
    [](const void *args, const normkiln_context *context) { return kRun(static_cast<const Struct *>(args), context); },
    [](const void *args, const normkiln_context *context, size_t *size) {
      return kWorkspaceSize(static_cast<const Struct *>(args), context, size);
    },
    &kBlankArgs<Struct, kOp>};

template <normkiln_op kOp>
inline constexpr const Entry &kForward =
    kEntry<kOp, Pass::kForward, normkiln_forward_args, normkiln_forward, normkiln_forward_workspace_size>;
template <normkiln_op kOp>
inline constexpr const Entry &kBackward =
    kEntry<kOp, Pass::kBackward, normkiln_backward_args, normkiln_backward, normkiln_backward_workspace_size>;

inline constexpr std::array kEntries = {&kForward<NORMKILN_LAYER_NORM>, &kBackward<NORMKILN_LAYER_NORM>,
                                        &kForward<NORMKILN_RMS_NORM>, &kBackward<NORMKILN_RMS_NORM>};

}  // namespace normkiln::python
