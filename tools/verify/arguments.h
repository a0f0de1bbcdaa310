// The struct of a call, for any signature.
#pragma once

#include <stdexcept>

#include "runtime/abi/kernel.h"

namespace normkiln::verify {

using namespace normkiln::internal;

class Arguments {
 public:
  // Every operand is absent, or zero.
  explicit Arguments(const Signature &signature) : signature_(&signature) {
    write_field(data(), 0, is_forward() ? sizeof(normkiln_forward_args) : sizeof(normkiln_backward_args));
    write_field(data(), offsetof(normkiln_forward_args, op), signature.op);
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

  normkiln_input operator[](int index) const { return read_field(data(), signature_->tensors[index].offset); }
  void set(int index, const normkiln_input &tensor) { write_field(data(), signature_->tensors[index].offset, tensor); }
  void move(int index, const void *to) {
    write_field(data(), signature_->tensors[index].offset + offsetof(normkiln_input, data), to);
  }

  // Through the public interface, as a user's program calls.
  normkiln_status call(const normkiln_context *context) const {
    return is_forward() ? normkiln_forward(static_cast<const normkiln_forward_args *>(data()), context)
                        : normkiln_backward(static_cast<const normkiln_backward_args *>(data()), context);
  }

 private:
  bool is_forward() const { return signature_->pass == Pass::kForward; }

  const Signature *signature_;
  alignas(void *)
      std::array<std::byte, 16 + (kMostScalars * sizeof(double)) + (kMostTensors * sizeof(normkiln_input))> bytes_{};
};

// Throws normkiln_last_error() unless the status is NORMKILN_OK.
inline void expect_ok(normkiln_status status) {
  if (status != NORMKILN_OK) throw std::runtime_error(normkiln_last_error());
}

}  // namespace normkiln::verify
