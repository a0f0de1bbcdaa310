// The struct of a call, for any signature.
#pragma once

#include <stdexcept>

#include "tools/verify/library.h"

namespace normkiln::verify {

using namespace normkiln::internal;

class Arguments {
 public:
  // Every operand is absent, or zero.
  explicit Arguments(const Signature &signature) : signature_(&signature) {
    write_field(data(), 0, size_t{signature.layout.size});
    if (is_norm(signature.op)) write_field(data(), offsetof(normkiln_forward_args, op), signature.op);
  }
  Arguments(const normkiln_forward_args &args) : signature_(&signature_of(args.op, Pass::kForward)) {
    write_field(data(), 0, args);
  }
  Arguments(const normkiln_backward_args &args) : signature_(&signature_of(args.op, Pass::kBackward)) {
    write_field(data(), 0, args);
  }

  const Signature &signature() const { return *signature_; }
  void *data() { return bytes_.data(); }
  const void *data() const { return bytes_.data(); }

  normkiln_input operator[](int index) const {
    const size_t offset = signature_->tensors[index].offset;
    return offset == 0 ? normkiln_input{} : read_field(data(), offset);
  }
  void set(int index, const normkiln_input &tensor) { write_field(data(), signature_->tensors[index].offset, tensor); }
  void move(int index, const void *to) {
    write_field(data(), signature_->tensors[index].offset + offsetof(normkiln_input, data), to);
  }
  void set_normalized_rank(int32_t rank) { write_field(data(), signature_->layout.normalized_rank, rank); }
  void set_accumulate(int32_t value) { write_field(data(), signature_->layout.accumulate, value); }

  // What the op's public function does, which is all that a user's program calls.
  normkiln_status call(const normkiln_context *context) const { return call(context, table_of(signature_->op)); }
  normkiln_status call(const normkiln_context *context, const KernelTable &table) const {
    return normkiln_run(data(), context, &table, signature_->pass);
  }

 private:
  const Signature *signature_;
  alignas(void *)
      std::array<std::byte, 24 + (kMostScalars * sizeof(double)) + (kMostTensors * sizeof(normkiln_input))> bytes_{};
};

// Throws normkiln_error() unless the status is NORMKILN_OK.
inline void expect_ok(normkiln_status status) {
  if (status != NORMKILN_OK) throw std::runtime_error(normkiln_error());
}

}  // namespace normkiln::verify
