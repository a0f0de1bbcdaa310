// Values for each column, between the caller's layout and the one that kernels use.
#pragma once

#include "runtime/call/matrix.h"

namespace normkiln::internal {

// Whether a kernel that reads in place can take a contiguous column, which is absent if its dtype is 0.
constexpr bool is_plain_column(const Operand &operand, normkiln_dtype own, normkiln_dtype op) {
  return own != 0 ? own == op : operand.if_absent == 1 || std::bit_cast<uint64_t>(operand.if_absent) == 0;
}

// The group that such a kernel reads for an absent column.
void *constant_group(const Operand &operand, normkiln_dtype op);

class Columns {
 public:
  Columns() = default;
  Columns(normkiln_dtype dtype, int64_t width, const KernelFunction *support)
      : support_(support),
        dtype_(compute_dtype(dtype)),
        width_(width),
        group_(group_size(dtype, width)),
        paired_(is_paired(dtype, width)) {}

  int64_t slots() const { return slots_for(width_); }
  int64_t bytes() const { return slots() * size_of(dtype_); }

  // Of a contiguous tensor, which is absent if its dtype is 0: whether kernels can read it, or add to it, where it
  // lies.
  bool usable_in_place(normkiln_dtype dtype) const { return dtype == dtype_ && !paired_; }
  bool can_sum_in_place(normkiln_dtype dtype) const { return usable_in_place(dtype) && whole() == width_; }

  // Between such a tensor and what kernels use. round() may overwrite the sums.
  [[gnu::noinline]] void convert(const std::byte *from, normkiln_dtype dtype, double if_absent, std::byte *to) const;
  [[gnu::noinline]] void round(std::byte *sums, std::byte *to, normkiln_dtype dtype) const;

  // The same for a row of a tensor with any strides. prepare() gives the tensor itself if it can.
  static int64_t scratch_to_finish(const Matrix &m) {
    return m.present() && !m.dense_rows ? m.width * m.element_size : 0;
  }
  int64_t scratch_to_prepare(const Matrix &m) const {
    return (usable_in_place(m.dtype) ? 0 : bytes()) + scratch_to_finish(m);
  }
  void *prepare(const Matrix &m, int64_t row, double if_absent, std::byte *scratch) const;
  void finish(std::byte *sums, const Matrix &m, int64_t row, std::byte *scratch) const;

  // The reverse of finish(), with as much scratch as prepare() takes. It gives the sums.
  std::byte *resume(const Matrix &m, int64_t row, std::byte *scratch) const;

  // Adds partial sums to totals of f64, and turns those totals back into sums.
  [[gnu::noinline]] void add_to_totals(const std::byte *sums, double *totals) const;
  [[gnu::noinline]] void round_totals(const double *totals, std::byte *sums) const;
  void add(const std::byte *from, std::byte *to) const;

 private:
  int64_t whole() const { return width_ & -group_; }
  void run(Support kind, const void *from, void *to, int64_t count) const;

  const KernelFunction *support_;
  normkiln_dtype dtype_;
  int64_t width_;
  int64_t group_;
  bool paired_;
};

}  // namespace normkiln::internal
