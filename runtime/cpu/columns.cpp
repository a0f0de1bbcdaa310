#include "runtime/cpu/columns.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace normkiln::internal {
namespace {

// A fixed inner count, which compilers turn into vector stores at any level of optimisation.
template <typename T>
void fill_groups(std::byte *memory, int64_t slots, T value) {
  for (int64_t i = 0; i < slots; i += kLargestGroup)
    std::fill_n(reinterpret_cast<T *>(memory) + i, kLargestGroup, value);
}

template <typename T>
void add_groups(const std::byte *__restrict from, std::byte *__restrict to, int64_t slots) {
  for (int64_t i = 0; i < slots; i += kLargestGroup) {
    T *sums = reinterpret_cast<T *>(to) + i;
    std::transform(sums, sums + kLargestGroup, reinterpret_cast<const T *>(from) + i, sums, std::plus());
  }
}

template <uint32_t kWord>
alignas(kCacheLine) constexpr auto kGroupOf = [] {
  std::array<uint32_t, kLargestGroup> words{};
  words.fill(kWord);
  return words;
}();

}  // namespace

void *constant_group(const Operand &operand, normkiln_dtype op) {
  const auto &ones = op == NORMKILN_F32   ? kGroupOf<0x3f800000>
                     : op == NORMKILN_F16 ? kGroupOf<0x3c003c00>
                                          : kGroupOf<0x3f803f80>;
  return const_cast<uint32_t *>((operand.if_absent == 0 ? kGroupOf<0> : ones).data());
}

void Columns::run(Support kind, const void *from, void *to, int64_t count) const {
  KernelArguments arguments;
  arguments.data[0] = const_cast<void *>(from);
  arguments.data[1] = to;
  arguments.width = static_cast<int32_t>(count);
  support_[static_cast<int>(kind)](&arguments);
}

void Columns::convert(const std::byte *from, normkiln_dtype dtype, double if_absent, std::byte *to) const {
  if (dtype == 0) {
    dtype_ == NORMKILN_F64 ? fill_groups(to, slots(), if_absent)
                           : fill_groups(to, slots(), static_cast<float>(if_absent));
  } else if (paired_) {
    const Support kind = dtype == NORMKILN_F32 ? Support::kF32ToPaired : Support::kBf16ToPaired;
    run(kind, from, to, whole());
    if (whole() < width_)
      run(kind, from + ((width_ - group_) * size_of(dtype)), to + (whole() * sizeof(float)), group_);
  } else {
    run(dtype == NORMKILN_F16 ? Support::kF16ToF32 : Support::kBf16ToF32, from, to, width_);
  }
}

void Columns::round(std::byte *sums, std::byte *to, normkiln_dtype dtype) const {
  const int64_t size = size_of(dtype_), ragged = width_ - whole();
  std::byte *tail = sums + (whole() * size);
  if (paired_) {
    const Support kind = dtype == NORMKILN_F32 ? Support::kPairedToF32 : Support::kPairedToBf16;
    if (ragged > 0) run(kind, tail, to + ((width_ - group_) * size_of(dtype)), group_);
    return run(kind, sums, to, whole());
  }
  if (ragged > 0) std::memmove(tail, tail + ((group_ - ragged) * size), ragged * size);
  if (dtype != dtype_) return run(dtype == NORMKILN_F16 ? Support::kF32ToF16 : Support::kF32ToBf16, sums, to, width_);
  std::memcpy(to, sums, width_ * size);
}

void *Columns::prepare(const Matrix &m, int64_t row, double if_absent, std::byte *scratch) const {
  std::byte *dense = m.present() ? m.row_address(row) : nullptr;
  if (m.present() && !m.dense_rows)
    m.copy(row, 1, dense = scratch + (usable_in_place(m.dtype) ? 0 : bytes()), /*gathers=*/true);
  if (usable_in_place(m.dtype)) return dense;
  convert(dense, m.dtype, if_absent, scratch);
  return scratch;
}

void Columns::finish(std::byte *sums, const Matrix &m, int64_t row, std::byte *scratch) const {
  round(sums, m.dense_rows ? m.row_address(row) : scratch, m.dtype);
  if (!m.dense_rows) m.copy(row, 1, scratch, /*gathers=*/false);
}

std::byte *Columns::resume(const Matrix &m, int64_t row, std::byte *scratch) const {
  const int64_t size = size_of(dtype_), ragged = width_ - whole();
  std::memset(scratch, 0, bytes());
  std::memmove(scratch, prepare(m, row, 0, scratch), paired_ ? 0 : width_ * size);
  std::byte *tail = scratch + (whole() * size);
  if (!paired_ && ragged > 0) std::memmove(tail + ((group_ - ragged) * size), tail, ragged * size);
  return scratch;
}

void Columns::add(const std::byte *from, std::byte *to) const {
  (dtype_ == NORMKILN_F32 ? add_groups<float> : add_groups<double>)(from, to, slots());
}

void Columns::add_to_totals(const std::byte *sums, double *totals) const {
  if (dtype_ == NORMKILN_F32) {
    run(Support::kAddToTotals, sums, totals, slots());
  } else {
    add(sums, reinterpret_cast<std::byte *>(totals));
  }
}

void Columns::round_totals(const double *totals, std::byte *sums) const {
  if (dtype_ == NORMKILN_F32) {
    std::transform(totals, totals + slots(), reinterpret_cast<float *>(sums),
                   [](double t) { return static_cast<float>(t); });
  } else {
    std::memcpy(sums, totals, bytes());
  }
}

}  // namespace normkiln::internal
