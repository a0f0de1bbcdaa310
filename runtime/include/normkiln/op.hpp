// What the functions in normkiln::ops share. Include <normkiln/ops.h>, or the header of your library.
#ifndef NORMKILN_OP_HPP
#define NORMKILN_OP_HPP

#include <array>

#include "normkiln/node.hpp"

namespace normkiln::detail {

// Fills the struct of a pass, inputs first, and allocates its outputs. An output that the inputs give no shape or dtype
// stays absent, and the runtime says what is wrong with them.
template <typename Args, size_t Outputs>
class OpCall {
 public:
  OpCall(const char *op, int normalized_rank, const normkiln_context *context) : context_(context) {
    if (is_cuda(context)) {
      throw Error(NORMKILN_INVALID_ARGUMENT,
                  op + std::string(": a result would be CPU memory; on CUDA, expected a call of the C function"));
    }
    args.struct_size = sizeof(args);
    args.normalized_rank = normalized_rank;
  }

  void read(normkiln_input &field, const View &view) { field = to_c<normkiln_input>(view); }
  void read_element(normkiln_input &field, const View &view, normkiln_dtype fixed = {}) {
    read(field, view);
    if (first_ == nullptr && view) first_ = &view;
    if (dtype_ == 0 && fixed == 0) dtype_ = view.dtype();
  }
  void read_either(normkiln_input &field, const View &view) {
    read_element(field, view, NORMKILN_F32);
    if (either_ == 0) either_ = view.dtype();
  }

  void write_element(normkiln_output &field, normkiln_dtype fixed = {}) {
    write(field, shape(), fixed != 0 ? fixed : dtype_ != 0 ? dtype_ : either_);
  }
  void write_either(normkiln_output &field) { write_element(field, either_); }
  void write_row(normkiln_output &field) { write(field, leading(), arithmetic()); }
  void write_groups(normkiln_output &field, int size, normkiln_dtype fixed = {}) {
    Shape own = leading(), row = shape();
    row.erase(row.begin(), row.begin() + static_cast<ptrdiff_t>(own.size()));
    own.push_back(count_elements(row) / size);
    write(field, std::move(own), fixed != 0 ? fixed : arithmetic());
  }
  void write_like(normkiln_output &field, const View &input) { write(field, input.shape(), input.dtype()); }

  // Gives the one output, or an array of all.
  NORMKILN_API auto run(normkiln_status (*function)(const Args *, const normkiln_context *)) {
    check(function(&args, context_));
    if constexpr (Outputs == 1) {
      return std::move(outputs_[0]);
    } else {
      return std::move(outputs_);
    }
  }

  Args args{};

 private:
  Shape shape() const { return first_ != nullptr ? first_->shape() : Shape(); }
  Shape leading() const {
    Shape sizes = shape();
    sizes.resize(sizes.size() - std::min(sizes.size(), static_cast<size_t>(std::max(args.normalized_rank, 1))));
    return sizes;
  }
  normkiln_dtype arithmetic() const { return dtype_ == NORMKILN_F64 ? NORMKILN_F64 : NORMKILN_F32; }
  void write(normkiln_output &field, Shape shape, normkiln_dtype dtype) {
    Tensor &output = outputs_[written_++];
    if (dtype != 0) output = Tensor(Uninitialized(), std::move(shape), dtype);
    field = owned_to_c<normkiln_output>(output);
  }

  const normkiln_context *context_;
  const View *first_ = nullptr;
  normkiln_dtype dtype_{}, either_{};
  std::array<Tensor, Outputs> outputs_;
  size_t written_ = 0;
};

}  // namespace normkiln::detail

#endif
