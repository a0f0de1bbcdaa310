// Values for each column, between the caller's layout and the one that kernels use.
#pragma once

#include "runtime/call/matrix.h"

namespace normkiln::internal {

class Columns {
 public:
  Columns(const Matrix &x, const KernelFunction *support)
      : support_(support),
        dtype_(compute_dtype(x.dtype)),
        width_(x.width),
        group_(group_size(x.dtype, x.width)),
        paired_(is_paired(x.dtype, x.width)) {}

  // Room for a value for each column of each group, the tail included, and then up to a multiple of the largest group.
  int64_t slots() const { return (width_ + kLargestGroup - 1) & -kLargestGroup; }
  int64_t bytes() const { return slots() * size_of(dtype_); }

  // A weight or bias as kernels read it: in place if it can be, or else in `scratch`.
  int64_t scratch_to_prepare(const Matrix &parameter) const {
    return usable_in_place(parameter) ? 0 : bytes() + scratch_to_finish(parameter);
  }
  const void *prepare(const Matrix &parameter, int if_absent, std::byte *scratch) const {
    return usable_in_place(parameter) ? parameter.data : convert(parameter, if_absent, scratch);
  }

  // Whether kernels can add up dweight or dbias where it lies, which leaves nothing to finish.
  bool can_sum_in_place(const Matrix &gradient) const { return usable_in_place(gradient) && whole() == width_; }

  // Rounds the sums of a kernel, which it may overwrite, into dweight or dbias.
  static int64_t scratch_to_finish(const Matrix &m) {
    return m.present() && !m.dense_rows ? m.width * m.element_size : 0;
  }
  [[gnu::noinline]] void finish(std::byte *sums, const Matrix &gradient, std::byte *scratch) const;

  // Adds partial sums to totals of f64, and turns those totals back into sums.
  [[gnu::noinline]] void add_to_totals(const std::byte *sums, double *totals) const;
  [[gnu::noinline]] void round_totals(const double *totals, std::byte *sums) const;
  void add(const std::byte *from, std::byte *to) const;

 private:
  bool usable_in_place(const Matrix &m) const { return m.dtype == dtype_ && m.dense_rows && !paired_; }
  int64_t whole() const { return width_ & -group_; }
  [[gnu::noinline]] const void *convert(const Matrix &parameter, int if_absent, std::byte *scratch) const;
  void run(Support kind, const void *from, void *to, int64_t count) const;

  const KernelFunction *support_;
  normkiln_dtype dtype_;
  int64_t width_;
  int64_t group_;
  bool paired_;
};

}  // namespace normkiln::internal
